"""Keras's optimizers, and ours for that library."""
