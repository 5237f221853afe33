"""The factors of the joint density: a response, a family and terms each."""
