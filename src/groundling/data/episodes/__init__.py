"""Episodes of steps and actions: their types, readers and span annotations."""
