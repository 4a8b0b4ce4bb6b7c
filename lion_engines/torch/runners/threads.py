"""The threads of the CPU kernels: torch's own, except where those may not have survived a fork."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import torch

from lion_core import _backend

from ..private import openmp_parallel

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.
_IMPORTER = os.getpid()


def threads() -> "_backend.Threads":
    return _backend.Threads(torch.get_num_threads(), _openmp(os.getpid()))


@cache
def _openmp(process: int) -> Any:
    """A forked child would wait for ever for its parent's team. Only Linux tells of every fork."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except (OSError, IndexError, ValueError):
        return None
    return None if process != _IMPORTER or flags & _FORKED_WITHOUT_EXEC else openmp_parallel()
