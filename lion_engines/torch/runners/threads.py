"""The threads of the CPU kernels: torch's own, except where those may not have survived a fork."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import torch

from lion_core._backends import cpu

from ..private import openmp_parallel

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.
_FEW_ELEMENTS = 2**16  # They take hardly longer than asking for threads would.
_IMPORTER = os.getpid()


def run_on_threads(worker: Any, frame: int, elements: int) -> None:
    if elements < _FEW_ELEMENTS:
        worker.call(frame)
    else:
        cpu.Threads(torch.get_num_threads(), _openmp(os.getpid())).run(worker, frame, elements)


@cache
def _openmp(process: int) -> Any:
    """A forked child would wait for ever for its parent's team. Only Linux tells of every fork."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except (OSError, IndexError, ValueError):
        return None
    return None if process != _IMPORTER or flags & _FORKED_WITHOUT_EXEC else openmp_parallel()
