"""Adapters for Gymnasium environments, their spaces and recorded demonstrations."""
