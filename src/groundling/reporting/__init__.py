"""Report types, and their rendering as HTML."""
