"""Which predictors each conditional of a wide or whole table keeps, and which it shrinks."""
