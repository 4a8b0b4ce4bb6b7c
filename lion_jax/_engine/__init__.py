"""A rule as an optax transformation."""
