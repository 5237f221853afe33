"""The kinds of term that add up to a linear predictor, one in each module."""
