"""Small helpers that know nothing of optimizers."""
