"""Training loops, checkpoints, seeding and pretrained models."""
