"""TALAR (Pang et al., 2023): learned task languages, and policies that are conditioned on them."""
