"""Making the memory of freed gradients leave the process.

glibc cannot put an aligned block into the hole that an equal one has left. So gradients that come
and go one at a time would keep about 0.8 bytes a parameter resident.
"""

import ctypes
import sys
from collections.abc import Iterable

from torch import Tensor

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
#: The holes are given back when they come to this share of all gradients, and so many bytes.
_SHARE, _LEAST = 1 / 32, 2**22


class Heap:
    def __init__(self, params: Iterable[Tensor]) -> None:
        self._limit, self._freed = max(_SHARE * sum(map(_size, params)), _LEAST), 0

    def free_gradient(self, param: Tensor) -> None:
        if _TRIM and self._freed > self._limit:  # Autograd may still hold the newest.
            _TRIM(ctypes.c_size_t(0))
            self._freed = 0
        param.grad = None
        self._freed += _size(param)


def _size(param: Tensor) -> int:
    return param.numel() * param.itemsize if param.is_cpu else 0
