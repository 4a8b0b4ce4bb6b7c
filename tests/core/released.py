"""Writes `tests/fixtures/v2/core`: rules in JSON, pickled runs, and a partition's vector."""

import pickle

import numpy as np

from tests.support.second_release import AFTER, BEFORE, FOLDER, RUNS, flat, tensors


def go_on(rule, params, state, steps):
    for step in steps:
        params, state = rule.step(params, tensors(step, params["bias"].dtype.name), state)
    return rule, params, state


if __name__ == "__main__":
    from lion_conformance._harness import vectors
    from lion_conformance._harness.vectors import making, streams

    folder, found = FOLDER / "core", {}
    folder.mkdir(parents=True)
    for name, (rule, dtype) in RUNS.items():
        params = tensors(-1, dtype)
        run = go_on(rule, params, rule.init(params), BEFORE)
        (folder / f"{name}.json").write_text(rule.to_json())
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(run))
        found[name] = flat(go_on(*run, AFTER)[1])
    np.savez(folder / "values.npz", **found)
    stream = streams.random("factor", steps=4).with_changing_lr(1.0)
    vectors.save(making.record(RUNS["partition"][0], "factor", "A factor.", stream), folder)
