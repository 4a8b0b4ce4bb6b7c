"""The data in a pickle. Whatever class or function it names, nothing is imported or run."""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from . import pickle_limits

#: In MiB. Tensors are not in the pickle.
LIMIT = 256


class Inert:
    """Stands for any class, function or object. It only keeps what the pickle gives it."""

    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any, **keywords: Any) -> "Inert":
        self = super().__new__(cls)
        self.args = args
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any) -> "Inert":
        return Inert(*args)

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def _drop(self, *items: Any) -> None:
        """A subclass of a dict, list or set is filled after it is made."""

    __setitem__ = append = extend = add = _drop


class _Dict(dict):
    def __setstate__(self, state: Any) -> None:
        """A module's state_dict has its layers' versions as an attribute."""


def _numpy_scalar(dtype: Any, data: Any = None) -> Any:
    """Schedulers that compute in NumPy leave such an lr."""
    known = dtype.args[0] in ("f2", "f4", "f8", "i4", "i8", "b1")
    return np.frombuffer(data, dtype.args[0])[0].item() if known else Inert()


_PLAIN: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _Dict,
    "collections.Counter": _Dict,
    "collections.defaultdict": lambda factory=None: {},
    "torch.Size": tuple,
    "_codecs.encode": lambda text, encoding: str.encode(text, "latin1"),
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
}


def loads(
    data: bytes, builders: Mapping[str, Callable[..., Any]] | None = None, tensors: int = 0
) -> Any:
    """Raises ValueError past the limits, which grow with the `tensors` that lie beside it.

    Args:
        builders: Our own functions, by the name that each stands in for.
    """
    pickle_limits.check(data, tensors)
    known = _PLAIN | dict(builders or {})

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            """A new object each time, since a pickle can set its attributes."""
            if builder := known.get(f"{module}.{name}"):
                return lambda *args: builder(*args)
            return type("Inert", (Inert,), {"name": f"{module}.{name}"})

        def persistent_load(self, key: Any) -> Any:
            return key

    return Unpickler(io.BytesIO(data)).load()
