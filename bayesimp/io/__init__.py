"""Reading and writing files: data, model files, exports and saved fits."""
