"""Columns that are measured with error: their true values are latent in every row."""
