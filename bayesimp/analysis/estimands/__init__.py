"""Quantities derived from the posterior: means, ratios, effects and curves."""
