"""torch's `GradScaler`, and the copy of a model that holds its averaged weights."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import swa_utils

from lion_core._util.lists import listed
from lion_porting.snapshot import Averages, LossScale

from .. import codec
from .model import state_of, stored

#: What DistributedDataParallel, `AveragedModel` and `torch.compile` put before a name.
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")


def scaler_of(optimizer: Any, scaler: Any) -> Any:
    """The one that was passed, or else that of accelerate's wrapper. None if it is disabled."""
    if scaler is None and type(optimizer).__name__ == "AcceleratedOptimizer":
        scaler = optimizer.scaler
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise TypeError(f"scaler must be a torch.amp.GradScaler, got {type(scaler).__name__}")
    return scaler if scaler is not None and scaler.is_enabled() else None


def loss_scale_of(scaler: Any) -> LossScale | None:
    return None if scaler is None else codec.loss_scale_of(scaler.state_dict())


def set_loss_scale(scaler: Any, new: LossScale | None) -> None:
    if new is not None:
        moved = {"scale": new.scale, "_growth_tracker": new.finite_steps}
        scaler.load_state_dict(scaler.state_dict() | moved)


def averaged_tensors(averaged: Any, model: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By the model's names."""
    if averaged is None:
        return {}
    if not isinstance(averaged, nn.Module):
        kind = type(averaged).__name__
        raise TypeError(f"averaged must be an AveragedModel or a copy of the model, got {kind}")
    state = state_of(averaged)
    own = {_WRAPPERS.sub("", n): x for n, x in state.tensors.items() if n not in state.transient}
    found = {n: own[short] for n in model if (short := _WRAPPERS.sub("", n)) in own}
    trained = [name for name, x in model.items() if x.requires_grad]
    if odd := [n for n in {*trained, *found} if n not in found or found[n].shape != model[n].shape]:
        raise ValueError(f"averaged is no copy of the model: it differs in {listed(sorted(odd))}")
    if any(found[name] is model[name] for name in trained):
        raise ValueError("averaged shares its parameters with the model, so it is no average")
    return found


def averages_of(averaged: Any, tensors: Mapping[str, Tensor]) -> Averages | None:
    if averaged is None:
        return None
    count = int(averaged.n_averaged) if isinstance(averaged, swa_utils.AveragedModel) else None
    return Averages({name: stored(x) for name, x in tensors.items()}, count, _decay(averaged))


def set_count(averaged: Any, count: int) -> None:
    if isinstance(averaged, swa_utils.AveragedModel):
        averaged.n_averaged.fill_(count)


def _decay(averaged: Any) -> float | None:
    """That of torch's own functions for an exponential average."""
    function: Any = getattr(averaged, "multi_avg_fn", None) or getattr(averaged, "avg_fn", None)
    if getattr(function, "__module__", None) != swa_utils.__name__:
        return None
    decay: float | None = inspect.getclosurevars(inspect.unwrap(function)).nonlocals.get("decay")
    return decay
