"""Images and their segmentation masks."""
