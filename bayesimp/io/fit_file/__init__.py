"""A fit as one file, in the format that docs/reference/file-format.md describes."""
