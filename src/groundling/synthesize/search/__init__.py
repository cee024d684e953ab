"""The search for programs that satisfy one task's examples."""
