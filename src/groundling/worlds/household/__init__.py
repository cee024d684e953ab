"""A symbolic household with ALFRED's actions and goals (Shridhar et al., 2020). It needs no display."""
