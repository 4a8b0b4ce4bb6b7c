"""The spec and its NumPy reference, with no framework."""
