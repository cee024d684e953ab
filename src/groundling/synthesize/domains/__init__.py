"""The built-in synthesis domains, and the lookup of a domain by name."""
