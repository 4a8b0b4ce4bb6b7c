"""What is said of saved state that does not fit."""

import warnings

FOREIGN = "the state was not saved by a built lion_tf optimizer"


class OtherVariablesError(ValueError):
    """The state has another number of slots, or other shapes, as after freezing a layer."""


def warn_of_skipping(reason: object) -> None:
    """As in Keras, state that cannot be used does not keep a model's weights from loading."""
    warnings.warn(f"Skipping the state of the optimizer: {reason}.", stacklevel=3)
