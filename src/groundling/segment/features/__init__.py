"""Conversion of episodes to numeric frame features and symbolic action sequences."""
