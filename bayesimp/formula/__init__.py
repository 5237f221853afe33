"""From formula text to terms."""
