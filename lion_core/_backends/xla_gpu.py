"""float32 quotients and roots for XLA on a GPU, where its own are approximate.

Those of float64 are not. It has over twice the digits, so rounding again gives the nearest float32.
"""

from collections.abc import Callable
from typing import Any

Cast = Callable[[Any, str], Any]

#: Beyond float32's range. Without it, LLVM narrows a widened division again.
_SCALE = 2.0**128


def wide_quotient(cast: Cast, a: Any, b: Any) -> Any:
    return cast((cast(a, "float64") * _SCALE) / (cast(b, "float64") * _SCALE), "float32")


def wide_root(cast: Cast, root: Callable[[Any], Any], x: Any) -> Any:
    return cast(root(cast(x, "float64")), "float32")
