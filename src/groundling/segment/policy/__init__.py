"""Policies that plan and execute a goal with the learned skills."""
