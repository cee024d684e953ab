"""The Segmenter: segmentation of demonstrations into labeled skills, planning and execution."""
