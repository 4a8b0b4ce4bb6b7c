"""A drop-in, which falls back to optax's own code for the steps that no rule takes."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import optax

from .._engine.unsupported import UnsupportedError


def extends(own: Mapping[str, Any]) -> bool:
    """Whether those options of ours ask for something that optax does not do."""
    return own not in ({}, {"rounding": "nearest"})


def warn_of_stock(name: str, refusal: Exception) -> None:
    message = f"optax's own code runs this {name}, so its values are optax's: {refusal}"
    warnings.warn(message, stacklevel=3)


@dataclass(eq=False)
class DropIn:
    """`ours` steps over the state of `stock`, which is None where it may not step in."""

    name: str
    ours: Any
    stock: optax.GradientTransformationExtraArgs | None
    _warned: bool = field(default=False, init=False)

    def update(
        self, updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, Any]:
        """If it is a mistake, optax raises its own error, with ours as the context."""
        try:
            return self.ours.update(updates, state, params)
        except UnsupportedError as refusal:
            if self.stock is None:
                raise
            result = self.stock.update(updates, state, params)
            if not self._warned:
                self._warned = True
                warn_of_stock(self.name, refusal)
            return result
