"""The settings of the permutation tests that validate explanations and descriptions."""

SHUFFLE_COUNT = 199  # the smallest possible p-value is 1 / (SHUFFLE_COUNT + 1)
SIGNIFICANCE_LEVEL = 0.01
