"""Skip patterns and derived columns: `applicable` and `derived`."""
