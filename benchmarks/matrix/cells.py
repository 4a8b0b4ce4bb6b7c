"""The axes of the matrix, and the order in which its cells are run."""

from itertools import product
from typing import NamedTuple

from lion_conformance._common.targets.spelling import stock_path
from lion_core._define.foreign import dialects_of
from lion_core._define.registry import BUILT_IN

from .models import MODELS


class Interface(NamedTuple):
    title: str
    library: str
    keras_backend: str = "tensorflow"


INTERFACES = {
    "torch": Interface("torch", "torch"),
    "jax": Interface("JAX update", "optax"),
    "jax-chain": Interface("JAX after clipping", "optax"),
    "jax-step": Interface("lion_jax.step", "optax"),
    "keras-graph": Interface("Keras in a graph", "keras"),
    "keras-xla": Interface("Keras under XLA", "keras"),
    "keras-jax": Interface("Keras on JAX", "keras", "jax"),
    "keras-torch": Interface("Keras on torch", "keras", "torch"),
}
DTYPES = ("float32", "bfloat16")


class Cell(NamedTuple):
    interface: str
    rule: str
    model: str
    dtype: str

    def __str__(self) -> str:
        return " ".join(self)

    @property
    def like(self) -> str:
        """The stock optimizer's library. Where torch.optim has none, the first that has one."""
        library, others = INTERFACES[self.interface].library, dialects_of(BUILT_IN[self.rule])
        return next(iter(others), library) if library == "torch" not in others else library

    @property
    def stock(self) -> str:
        """The import path of that library's optimizer. Empty if it has none."""
        return stock_path(BUILT_IN[self.rule], self.like)


def rounds(
    interfaces: list[str], rules: list[str], models: list[str], dtypes: list[str]
) -> list[list[Cell]]:
    """Each round has every rule through every interface, and the inputs take turns among them.

    So the first rounds are a fair sample, and all of them are the whole matrix.
    """
    inputs = list(product(dtypes, models))
    found: list[list[Cell]] = [[] for _ in inputs]
    stride = 3 if len(inputs) % 3 else 1
    for (row, interface), (column, rule) in product(enumerate(interfaces), enumerate(rules)):
        for turn, cells in enumerate(found):
            dtype, model = inputs[(row + column + stride * turn) % len(inputs)]
            if (cell := Cell(interface, rule, model, dtype)).stock:
                cells.append(cell)
    return found


AXES = {"interface": [*INTERFACES], "rule": [*BUILT_IN], "model": [*MODELS], "dtype": [*DTYPES]}
