"""`conditionals="auto"`: the terms and distribution of each conditional, chosen from the data."""
