"""Measures one case in a process of its own: `python -m benchmarks.worker CASE DEVICE OUTPUT`."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from lion_conformance._harness.modes import BACKENDS

from .cases import Case
from .measure import compare, reason, resident_growth


def measure(case: Case, device: str) -> dict[str, Any] | str:
    if device == "cpu" and hasattr(os, "sched_setaffinity"):  # XLA starts a thread for each core.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: case.threads])
    driver = BACKENDS[case.backend].load()
    if not driver.device_name(device):
        return f"{case.backend} finds no {device} device"
    extra_bytes = resident_growth if device == "cpu" else lambda step: None
    if case.backend == "jax":
        import jax

        from . import jax_steps

        with jax.default_device(driver.find_device(device)):  # Its steps wait for their results.
            return compare(jax_steps.optimizer_steps(case), extra_bytes)
    if case.backend == "tensorflow":
        import tensorflow as tf

        from . import keras_steps

        with driver.on(device):
            steps = keras_steps.optimizer_steps(case)
            return compare(steps, extra_bytes, tf.test.experimental.sync_devices)
    import torch

    from . import torch_steps

    if device == "cpu":
        torch.set_num_threads(case.threads)
    elif device == "cuda":
        extra_bytes = torch_steps.cuda_growth
    build = torch_steps.training_steps if case.suite == "training" else torch_steps.optimizer_steps
    return compare(build(case, device), extra_bytes, getattr(torch, device).synchronize)


if __name__ == "__main__":
    write = Path(sys.argv[3]).write_text
    try:
        write(json.dumps(measure(Case(*json.loads(sys.argv[1])), sys.argv[2])))
    except Exception as error:
        write(json.dumps(reason(error)))
        raise
