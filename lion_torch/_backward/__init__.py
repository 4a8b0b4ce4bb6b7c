"""Stepping each tensor during the backward pass."""
