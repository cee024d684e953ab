"""Mapping of annotation sentences to skills, and generation of labels for new segments."""
