"""Snapshots and traces of torch optimizers."""
