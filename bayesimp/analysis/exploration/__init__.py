"""Exploration of missing-data patterns and their associations."""
