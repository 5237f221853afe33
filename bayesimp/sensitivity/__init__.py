"""Sensitivity to data that are missing not at random."""
