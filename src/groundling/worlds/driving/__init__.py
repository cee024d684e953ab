"""A two-car driving game in which the cars cannot see each other, and agents that communicate."""
