"""Someone else's optimizer: finding it from text, and building it with a rule's settings."""
