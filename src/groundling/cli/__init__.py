"""The `groundling` command line."""
