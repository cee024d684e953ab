"""Training of the HSMM: alignment, skill induction, unsupervised discovery and calibration."""
