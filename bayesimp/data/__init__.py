"""Typed columns from a frame or a file, and back."""
