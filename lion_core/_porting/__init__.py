"""Snapshots and traces: their files, and matching tensors between frameworks."""
