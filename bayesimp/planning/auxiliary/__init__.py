"""`auxiliary="auto"`: the selection of auxiliary variables from the unmodelled columns."""
