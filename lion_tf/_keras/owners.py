"""Telling whether saved slots, which are stored by position, belong to other variables.

Paths cannot tell, since Keras numbers the layers of each new model on from the last. So a variable
with another path must also have been given other values than the slots' owner had.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lion_core._util.lists import listed

from .misfit import OtherVariablesError

_SAMPLES = 4
WIDTH = 1 + _SAMPLES


def marks(variables: Sequence[Any]) -> np.ndarray:
    """A row for each variable: its path's checksum, and a few of its values."""
    rows = [[_checksum(v), *samples(v.numpy())] for v in variables]
    return np.array(rows, np.float64).reshape(-1, WIDTH)


def check(saved: Any, variables: Sequence[Any], loaded: Callable[[Any], Any]) -> None:
    """`loaded` gives the values that a variable gets from the same file, or None if none."""
    pairs = zip(saved, variables, strict=True) if len(saved) == len(variables) else ()
    others = [_path(v) for row, v in pairs if row[0] != _checksum(v) and _differs(row, loaded(v))]
    if others:
        raise OtherVariablesError(f"the state was saved for other variables than {listed(others)}")


def _differs(row: Any, values: Any) -> bool:
    """A file may be loaded in 16 bits, and loading sets LoRA's matrices to zero."""
    found = samples(0 if values is None else values)
    return bool(found.any()) and not np.allclose(found, row[1:], 2**-7, 2**-24, equal_nan=True)


def _path(variable: Any) -> str:
    return getattr(variable, "path", variable.name)


def _checksum(variable: Any) -> int:
    return zlib.crc32(_path(variable).encode())


def samples(values: Any) -> np.ndarray:
    flat = np.asarray(values).reshape(-1)
    return np.resize(flat[:: flat.size // _SAMPLES or 1].real.astype(np.float64), _SAMPLES)
