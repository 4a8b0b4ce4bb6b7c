"""Writes `tests/fixtures/v2/porting`: snapshots and traces of runs in torch."""

import pickle

import numpy as np
import torch

import lion_conformance
import lion_torch
from lion_torch import optim
from tests.support.second_release import AFTER, BEFORE, FOLDER, RUNS, flat, tensors
from tests.torch.support import to_numpy, to_torch


def start(name):
    rule, dtype = RUNS.get(name, (None, "float32"))
    params = {key: to_torch(x).requires_grad_() for key, x in tensors(-1, dtype).items()}
    if rule:
        return lion_torch.from_rule(rule, params.items()), params
    return {"drop-in": optim, "stock": torch.optim}[name].AdamW(params.items(), 0.01), params


def go_on(optimizer, params, steps):
    for step in steps:
        for key, grad in tensors(step).items():
            params[key].grad = to_torch(grad).to(params[key].dtype)
        optimizer.step()
    return flat({key: to_numpy(param) for key, param in params.items()})


def results():
    """What porting's functions return, which a user may pickle."""
    optimizer, params = start("stock")
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    for step in BEFORE:
        go_on(optimizer, params, [step])
        scheduler.step()
    return (
        lion_torch.snapshot(optimizer, params, scheduler),
        lion_conformance.identify(lambda params: torch.optim.SGD(params, 0.1)),
        lion_conformance.translate("torch.optim.SGD(lr=0.1)", to="jax"),
    )


NAMES = [*RUNS, "drop-in"]
TRACED = ["partition", "int8", "own-rule", "bfloat16", "stock"]

if __name__ == "__main__":
    folder, found = FOLDER / "porting", {}
    folder.mkdir(parents=True)
    for name in NAMES:
        run = start(name)
        go_on(*run, BEFORE)
        lion_torch.snapshot(*run).save(folder / f"{name}.safetensors")
        found[name] = go_on(*run, AFTER)
    np.savez(folder / "values.npz", **found)
    (folder / "results.pkl").write_bytes(pickle.dumps(results()))
    for name in TRACED:
        optimizer, params = start(name)
        with lion_torch.record(optimizer, folder / f"{name}-trace", params):
            go_on(optimizer, params, BEFORE)
