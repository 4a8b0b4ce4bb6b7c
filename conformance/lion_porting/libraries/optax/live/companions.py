"""Loss scales and averaged weights, which JAX programs keep beside the optimizer's state."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from lion_core._util.checks import decay_rate
from lion_core._util.lists import listed
from lion_jax._engine.trees import placed_like
from lion_porting.snapshot import Averages, LossScale

from .model import Leaf, arrays_of, replaced
from .state import scalar

#: The fields for the scale and its count: in flax's `DynamicScale`, and jmp's `DynamicLossScale`.
_FLAX, _JMP = ("scale", "fin_steps"), ("loss_scale", "counter")


def loss_scale_of(held: Any) -> LossScale | None:
    if held is None:
        return None
    fields = _fields(held)
    scale, steps = (np.asarray(getattr(held, name)).item() for name in fields)
    if fields == _JMP:
        return LossScale(scale, steps, held.period, held.factor, 1 / held.factor)
    return LossScale(scale, steps, held.growth_interval, held.growth_factor, held.backoff_factor)


def with_loss_scale(held: Any, new: LossScale) -> Any:
    numbers = dict(zip(_fields(held), new[:2], strict=True))
    return dataclasses.replace(held, **{n: filled(getattr(held, n), x) for n, x in numbers.items()})


def _fields(held: Any) -> tuple[str, str]:
    for fields in (_FLAX, _JMP):
        if dataclasses.is_dataclass(held) and all(hasattr(held, name) for name in fields):
            return fields
    raise TypeError(
        "loss_scale must be flax's DynamicScale or jmp's DynamicLossScale, "
        f"got {type(held).__name__}"
    )


def averages_of(held: Any, decay: Any, model: Mapping[str, Leaf]) -> Averages | None:
    if held is None:
        if decay is not None:
            raise ValueError("ema_decay is that of averages: pass those too")
        return None
    if _is_ema(held) and decay is None:
        raise ValueError("optax.ema's state does not hold its decay: pass ema_decay=")
    own = {name: leaf.stored for name, leaf in _leaves(held).items()}
    if odd := [n for n, x in own.items() if n not in model or model[n].stored.shape != x.shape]:
        raise ValueError(f"averages must be a tree like params, but it differs in {listed(odd)}")
    decay = None if decay is None else decay_rate("ema_decay", decay)
    return Averages(own, scalar(held.count) if _is_ema(held) else None, decay, _is_ema(held))


def with_averages(held: Any, arrays: Any, count: int) -> Any:
    leaves = _leaves(held)
    new = {name: leaves[name].like(array) for name, array in arrays}
    if not _is_ema(held):
        return replaced(held, leaves, new)
    return held._replace(ema=replaced(held.ema, leaves, new), count=filled(held.count, count))


def _leaves(held: Any) -> dict[str, Leaf]:
    return arrays_of(held.ema if _is_ema(held) else held)


def _is_ema(held: Any) -> bool:
    return type(held).__name__ == "EmaState"


def filled(tree: Any, number: float) -> Any:
    """A Python number stays one."""

    def leaf(old: Any) -> Any:
        if isinstance(old, int | float):
            return number
        return placed_like(np.full(old.shape, number, old.dtype), old)

    return jax.tree.map(leaf, tree)
