"""A network's units: capturing, explaining and editing them."""
