"""optax's transformations, and ours for that library."""
