"""What runs a rule over one framework's arrays. It is private.

`lion_torch` and `lion_jax` each stand on one engine, and `lion_tf` on that of Keras's backend.
"""
