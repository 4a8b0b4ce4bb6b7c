"""Snapshots and traces of optax states."""
