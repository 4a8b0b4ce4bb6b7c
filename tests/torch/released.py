"""Writes `tests/fixtures/v2/torch`: state_dicts, pickles and distributed checkpoints."""

from functools import partial

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.optim import lr_scheduler

import lion_torch
from lion_core import AdamW, Clip, Muon, Partition, Schedule
from lion_torch import optim
from tests.support.second_release import AFTER, BEFORE, FOLDER, RUNS, flat, tensors

from .support import to_torch

MUON = Partition.muon(muon=Muon(0.02, precision="float32"), others=AdamW(0.003))
OURS = {"schedule": Schedule("cosine", 9), "clip": Clip(global_norm=2.0), "no_decay": ["bias"]}


def by_rule(rule):
    return lambda model: lion_torch.from_rule(rule, model.named_parameters())


def drop_in(name, **settings):
    return lambda model, **more: getattr(optim, name)(
        model.named_parameters(), 0.01, **settings, **more
    )


def warm_up(step):
    return (step + 1) / 7


def in_sequence(optimizer):
    first = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3)
    return lr_scheduler.SequentialLR(optimizer, [first, lr_scheduler.StepLR(optimizer, 1)], [3])


class Plateau(lr_scheduler.ReduceLROnPlateau):
    def step(self):
        super().step(1.0)


class Homemade:
    """A scheduler that is none of torch's."""

    def __init__(self, optimizer):
        self.inner, self.steps = optimizer, 0
        self.peaks = [group["lr"] for group in optimizer.param_groups]

    def step(self):
        self.steps += 1
        for group, peak in zip(self.inner.param_groups, self.peaks, strict=False):
            group["lr"] = peak / (1 + self.steps)

    def state_dict(self):
        return {"steps": self.steps, "peaks": self.peaks}

    def load_state_dict(self, state):
        vars(self).update(state)


SCHEDULERS = {
    "lambda": partial(lr_scheduler.LambdaLR, lr_lambda=warm_up),
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=5, eta_min=0.1),
    "sequence": in_sequence,
    "plateau": partial(Plateau, factor=0.6, patience=0, min_lr=0.5),
    "cycle": partial(lr_scheduler.OneCycleLR, max_lr=2.0, total_steps=9, cycle_momentum=False),
    "homemade": Homemade,
}
#: By name, what builds the optimizer, the dtype of its weights, and what builds its scheduler.
TORCH_RUNS = {
    **{name: (by_rule(rule), dtype, None) for name, (rule, dtype) in RUNS.items()},
    **{f"partition-{name}": (by_rule(MUON), "float32", x) for name, x in SCHEDULERS.items()},
    "partition-groups": (
        lambda model: lion_torch.from_rule(
            MUON, [{"params": [model["bias"]], "tag": "first"}, {"params": [model["kernel"]]}]
        ),
        "float32",
        SCHEDULERS["lambda"],
    ),
    "muon": (lambda model: lion_torch.Muon([("kernel", model["kernel"])]), "float32", None),
    **{f"drop-in-{x}": (drop_in("AdamW"), x, None) for x in ("float32", "bfloat16", "float16")},
    "drop-in-sgd": (drop_in("SGD", momentum=0.9), "bfloat16", None),
    "drop-in-adafactor": (drop_in("Adafactor", eps=(1e-7, 1e-3)), "bfloat16", None),
    "drop-in-settings": (drop_in("AdamW", **OURS), "float32", None),
    "drop-in-carry": (drop_in("AdamW", kahan=True, **OURS), "bfloat16", None),
    "drop-in-int8": (drop_in("SGD", momentum=0.9, slot_dtype="int8"), "float32", None),
}
#: Those that are also pickled whole.
PICKLED = [*RUNS, "partition-cosine", "drop-in-float32", "drop-in-carry", "drop-in-int8"]
#: Those that are also a distributed checkpoint, and whether it is in the flat form.
DISTRIBUTED = {
    "partition-lambda": False,
    "partition-halved": True,
    "int8": False,
    "bfloat16": True,
    "drop-in-sgd": False,
    "drop-in-int8": False,
}


def network(dtype):
    model = torch.nn.ParameterDict()
    for name, array in tensors(-1, dtype).items():
        model[name] = to_torch(array)
    return model


def start(name, **settings):
    build, dtype, schedule = TORCH_RUNS[name]
    optimizer = build(model := network(dtype), **settings)
    return model, optimizer, schedule and schedule(optimizer)


def go_on(model, optimizer, scheduler, steps):
    """The weights after these steps."""
    for step in steps:
        for name, grad in tensors(step, str(model["bias"].dtype).removeprefix("torch.")).items():
            model[name].grad = to_torch(grad)
        optimizer.step()
        model.zero_grad()
        if scheduler:
            scheduler.step()
    return flat({name: param.detach().float() for name, param in model.items()})


def distributed_state(name, model, optimizer, scheduler):
    options = StateDictOptions(flatten_optimizer_state_dict=DISTRIBUTED[name])
    weights, state = get_state_dict(model, optimizer, options=options)
    rest = {"scheduler": scheduler.state_dict()} if scheduler else {}
    return {"model": weights, "optimizer": state, **rest}


if __name__ == "__main__":
    folder, found = FOLDER / "torch", {}
    folder.mkdir(parents=True)
    for name in TORCH_RUNS:
        run = start(name)
        go_on(*run, BEFORE)
        parts = zip(("model", "optimizer", "scheduler"), run, strict=True)
        torch.save({key: x.state_dict() for key, x in parts if x}, folder / f"{name}.pt")
        if name in PICKLED:
            torch.save(run, folder / f"{name}.pkl")
        if name in DISTRIBUTED:
            dcp.save(distributed_state(name, *run), checkpoint_id=folder / name)
        found[name] = go_on(*run, AFTER)
    np.savez(folder / "values.npz", **found)
