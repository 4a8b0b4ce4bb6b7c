"""Traces of the NumPy reference, and the command line, for tests that need no framework."""

import json
from pathlib import Path

import numpy as np

from lion_core import Adam
from lion_porting.trace import Observed, Recording
from tests.support.command import main

FIXTURES = Path(__file__).parents[2] / "tests" / "fixtures"
TRACE, VECTOR = FIXTURES / "trace-v1", FIXTURES / "vector-v1.safetensors"
RULE = Adam(lr=0.01)
SHAPES = {"w": (6, 5), "b": (5,)}


def noise(seed, shapes=SHAPES):
    random = np.random.default_rng(seed)
    return {name: np.float32(random.normal(size=shape)) for name, shape in shapes.items()}


def recording(folder, start=1, stop=None, last=None, overwrite=False):
    return Recording(
        folder, "numpy", "test", start=start, stop=stop, last=last, overwrite=overwrite
    )


def run(
    folder,
    rule=RULE,
    steps=6,
    *,
    shapes=SHAPES,
    stated=True,
    alter=None,
    view=dict,
    observe=None,
    **window,
):
    """`alter(step, grads, state)` plants a fault in place. `view` renames what is recorded."""
    trace, params = recording(folder, **window), noise(0, shapes)
    state = rule.init(params)
    for step in range(1, steps + 1):
        grads = noise(step, shapes)
        if alter:
            alter(step, grads, state)
        if observe:
            observe(trace, step)
        shown = view(grads)
        slots = {slot: view(nest) for slot, nest in state.slots.items()}
        seen = {
            name: Observed(
                weight,
                shown[name],
                rule._for_tensor(name, weight.ndim) if stated else None,
                None,
                state.count,
                {
                    slot: nest[name]
                    for slot, nest in slots.items()
                    if stated and nest[name] is not None
                },
            )
            for name, weight in view(params).items()
        }
        params, state = rule.step(params, grads, state)
        trace._add(step - 1, seen, view(params))
    return folder


def cli(capsys, *arguments):
    """The exit code, and the output or else the error."""
    code = main([str(argument) for argument in arguments])
    out, err = capsys.readouterr()
    if code == 2:
        assert not out
        return code, err
    return code, json.loads(out) if "--json" in arguments else " ".join(out.split())
