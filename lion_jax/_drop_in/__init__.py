"""What `lion_jax.optax` is made of: optax's arguments and state around our engine."""
