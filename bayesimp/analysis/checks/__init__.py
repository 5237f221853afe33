"""Model checks and comparison."""
