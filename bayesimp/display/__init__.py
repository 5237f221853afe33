"""What the analyst reads."""
