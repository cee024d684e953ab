"""Policy networks, with their observation and mission encoders."""
