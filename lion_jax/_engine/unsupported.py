"""The one error after which a drop-in leaves a step to optax."""


class UnsupportedError(ValueError, TypeError):
    """optax takes this value or this type, and no rule does."""
