"""The few hundred elements of observed runs that a fit looks at, as flat float64 arrays."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lion_conformance._common.arrays import norm
from lion_conformance._common.rounding import ROUNDINGS, spacing
from lion_conformance._harness.vectors.streams import Noise
from lion_core._frontend import as_reals
from lion_core._util.dtypes import real

#: The error, as a share of an element's usual step, up to which a rule explains a run. In float32,
#: `1 - 0.999**t` alone can be 6e-5 off.
TOLERANCE = 2e-4

#: Later steps are not read.
STEPS = 16

# What the rounding of a float64 weight may add to an error, however small the step.
_WIDE_NOISE = 1e-12

_ELEMENTS = 320  # For all tensors together, but at least `_FEWEST` of each.
_FEWEST = 4
_SMALL = 64  # The smallest tensor up to this size is kept whole in any case.


class Step(NamedTuple):
    """One update, with tensors by name.

    Attributes:
        grads: What the optimizer was given. A tensor that lacks one is left out of the fit.
        weights: The weights after the update.
        lr: The lr that the update used, with any schedule applied, or None if that is not known.
    """

    grads: Mapping[str, np.ndarray | None]
    weights: Mapping[str, np.ndarray]
    lr: float | None = None


class Run(NamedTuple):
    """An optimizer's run from a fresh state: the initial weights, then its steps in order."""

    start: Mapping[str, np.ndarray]
    steps: Iterable[Step]


class Tensor(NamedTuple):
    name: str
    rank: int
    whole: bool


@dataclass(frozen=True, eq=False)
class Sample:
    """Arrays have the axes (step, 1, element), of which the second is for batches of values.

    Attributes:
        owner: The index of each element's tensor. Every run has tensors of its own.
        params: The weights before each step.
        updates: What each step added to them.
        lrs: NaN where the lr is not known.
        tensor_norms: The norm of the whole gradient that the element is part of.
        global_norms: The norm over all gradients of the element's run.
        noise: For all steps, the size of step below which the weight's rounding takes over.
        weights: For all steps, one over the sum of that and the element's usual step.
        varying_lr: Whether each step may have an lr of its own that is not known.
    """

    tensors: list[Tensor]
    owner: np.ndarray
    params: np.ndarray
    grads: np.ndarray
    updates: np.ndarray
    lrs: np.ndarray
    tensor_norms: np.ndarray
    global_norms: np.ndarray
    noise: np.ndarray
    weights: np.ndarray
    varying_lr: bool

    def by_tensor(self, values: np.ndarray) -> np.ndarray:
        """The sum over each tensor's elements, in place of the last axis."""
        starts = np.flatnonzero(np.diff(self.owner, prepend=-1))
        return np.add.reduceat(values, starts, axis=-1)


def sample(runs: Sequence[Run], varying_lr: bool) -> Sample:
    """Reads each run's steps once, and keeps only the chosen elements."""
    found = [part for run in runs for part in _read(run)]
    if not found:
        raise ValueError("there is nothing to fit: no tensor has finite values at every step")
    steps = min(len(columns) for _, columns in found)
    stacked = np.concatenate([columns[:steps] for _, columns in found], axis=-1)
    before, after, noise, grads, lrs, tensor_norms, global_norms = stacked.swapaxes(0, 1)[
        :, :, None
    ]

    updates = after - before
    usual = np.sqrt(np.mean(updates**2, axis=0))
    # An element that stays at zero has no size of its own.
    noise = np.where(usual + abs(before).max(axis=0) == 0, usual.max() or 1.0, noise.max(axis=0))
    owner = np.repeat(range(len(found)), [columns.shape[-1] for _, columns in found])
    tensors = [tensor for tensor, _ in found]
    arrays = before, grads, updates, lrs, tensor_norms, global_norms, noise, 1 / (usual + noise)
    return Sample(tensors, owner, *arrays, varying_lr)


def _read(run: Run) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Each usable tensor, with an array of the axes (step, column, element)."""
    chosen = _choose({name: as_reals(np.asarray(x)).size for name, x in run.start.items()})
    before = {name: _pick(run.start[name], places) for name, places in chosen.items()}
    rows: dict[str, list[np.ndarray]] = {name: [] for name in chosen}
    for step in itertools.islice(run.steps, STEPS):
        grads: Mapping[str, Any] = step.grads
        norms = {name: norm(np.asarray(x)) for name, x in grads.items() if x is not None}
        global_norm = math.hypot(*norms.values())
        rows = {name: earlier for name, earlier in rows.items() if name in norms}
        for name, earlier in rows.items():
            after = _pick(step.weights[name], chosen[name])
            dtype = real(np.asarray(step.weights[name]).dtype.name)
            rounding = ROUNDINGS / 2 * spacing(np.maximum(abs(before[name]), abs(after)), dtype)
            noise = rounding / (_WIDE_NOISE if dtype == "float64" else TOLERANCE)
            lr = np.nan if step.lr is None else step.lr
            columns = before[name], after, noise, _pick(grads[name], chosen[name])
            earlier.append(np.stack(np.broadcast_arrays(*columns, lr, norms[name], global_norm)))
            before[name] = after
    for name, earlier in rows.items():
        if earlier and np.isfinite((stacked := np.stack(earlier))[:, :4]).all():
            start = np.asarray(run.start[name])
            yield Tensor(name, start.ndim, len(chosen[name]) == as_reals(start).size), stacked


def _choose(sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
    """The flat places to look at, in each tensor that has any."""
    sizes = {name: size for name, size in sizes.items() if size}
    share = max(_FEWEST, _ELEMENTS // max(len(sizes), 1))
    smallest = min(sizes, key=lambda name: (sizes[name] == 1, sizes[name]), default=None)
    return {
        name: np.arange(size)
        if size <= share or (name == smallest and size <= _SMALL)
        else np.unique(Noise(name).integers(0, size, (share,)))
        for name, size in sizes.items()
    }


def _pick(array: np.ndarray, places: np.ndarray) -> np.ndarray:
    return as_reals(np.asarray(array))[places].astype(np.float64)
