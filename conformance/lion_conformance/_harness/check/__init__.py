"""Holding an optimizer to a vector or a rule: identical, or close."""
