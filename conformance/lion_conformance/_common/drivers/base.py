"""What the harness asks of an optimizer, whatever its framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from lion_core import Rule
from lion_core._frontend import output_axis_of
from lion_core._util.dtypes import working

from ..arrays import Tensors, Values


class Driver(ABC):
    """One run of one optimizer on its own copy of the parameters, with NumPy arrays in and out."""

    #: False for an optimizer whose learning rate cannot be changed from outside.
    takes_lr = True
    #: "numpy", "torch", "keras" or "jax", for a driver of anyone's optimizer.
    framework: str
    #: The framework's own object, if there is one.
    optimizer: Any = None

    @property
    def output_axis(self) -> int:
        """Where its framework puts a kernel's outputs."""
        return output_axis_of(self.framework)

    @abstractmethod
    def step(self, grads: Tensors, lr: float | None) -> None:
        """Update once. A run gives an `lr` at every step, or at none.

        In torch and Keras, a tensor that `grads` lacks has no gradient.
        """

    @abstractmethod
    def params(self) -> Tensors:
        """The parameters now. Later steps do not change these arrays."""

    def skip(self, steps: int) -> bool:
        """Count that many updates more, before the first. False if the count is out of reach."""
        return False

    def save(self) -> Any:
        """The state as a checkpoint holds it, for the `load` of a fresh run."""
        raise NotImplementedError

    def load(self, saved: Any) -> None:
        raise NotImplementedError

    def slots(self) -> Values | None:
        """The slots now, or None for someone else's optimizer, whose state is its own affair."""
        return None

    def check_placement(self) -> None:  # noqa: B027
        """Raises if the last step did not run on the device, and in the mode, that were asked for.

        Frameworks fall back without a word, and right values would then prove nothing.
        """


def check_devices(found: Iterable[str], wanted: str) -> None:
    if others := set(found) - {wanted}:
        raise RuntimeError(f"the parameters are on {', '.join(sorted(others))}, not on {wanted}")


def is_wide(params: Tensors) -> bool:
    """Whether a step needs float64, which JAX and Keras must be told."""
    return any(working(param.dtype.name) == "float64" for param in params.values())


#: Starts a fresh run from some parameters.
Start = Callable[[Tensors], Driver]


def slot_values(rule: Rule, params: Mapping[str, Any], slots: Mapping[str, Any]) -> Values:
    """From a dict of tensors for each slot, with None where a tensor has no such slot.

    A shared slot is one scalar there, and counts here as a slot of each tensor that reads it.
    """
    shared = {
        (slot, name): np.array(slots[key])
        for name, x in (params.items() if rule._shared else ())
        for slot, key in rule._for_tensor(name, len(x.shape))._shared_keys.items()
    }
    return shared | {
        (slot, name): np.array(tensor)
        for slot, tensors in slots.items()
        if isinstance(tensors, dict)
        for name, tensor in tensors.items()
        if tensor is not None
    }
