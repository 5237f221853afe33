"""Descriptive statistics of the completed data: the Table 1 of a paper."""
