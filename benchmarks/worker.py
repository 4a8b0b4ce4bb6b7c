"""Measures one case in a process of its own: `python -m benchmarks.worker CASE DEVICE OUTPUT`."""

import json
import os
import sys
from functools import partial
from pathlib import Path

from .cases import Case
from .measure import compare, resident_growth


def measure(case: Case, device: str) -> dict[str, dict[str, object]]:
    if hasattr(os, "sched_setaffinity"):  # JAX and TensorFlow start a thread for each core.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: case.threads])
    if case.suite.startswith("jax"):
        from . import jax_steps

        return compare(jax_steps.optimizer_steps(case), resident_growth)
    if case.suite.startswith("keras"):
        from . import keras_steps

        return compare(keras_steps.optimizer_steps(case), resident_growth)
    from . import torch_steps

    build = torch_steps.training_steps if case.suite == "training" else torch_steps.optimizer_steps
    return compare(build(case, device), partial(torch_steps.extra_bytes, device=device))


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(measure(Case(*json.loads(sys.argv[1])), sys.argv[2])))
