"""Rendering turtle drawings as the images that the `logo` domain expects."""

from groundling.synthesize.domains.logo.functions import picture

__all__ = ["picture"]
