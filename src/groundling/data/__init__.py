"""Reading and writing rows, episodes, images and activations, and the caches and serializer."""
