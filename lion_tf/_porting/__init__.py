"""Snapshots and traces of Keras optimizers."""
