"""Tokenization, sentence embeddings and sentence classification."""
