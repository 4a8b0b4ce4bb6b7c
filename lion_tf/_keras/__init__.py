"""A rule as a Keras optimizer: its arguments, hooks and saved state."""
