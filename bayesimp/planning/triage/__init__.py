"""What a model does with the columns that the user did not name, and with faults in the input."""
