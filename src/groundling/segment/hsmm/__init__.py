"""The hidden semi-Markov model (HSMM) of skills: emissions, durations, transitions and inference."""
