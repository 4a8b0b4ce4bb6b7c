"""A norm in one pass over memory in place of two.

Its first pass finds the largest magnitude, and its second sums the squares, scaled by that
magnitude's power of two. That power is mostly the last step's, so the first pass sums with it. The
second then runs only on the tensors for which that was wrong, and the totals are always the same.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ..._compile.passes import GUESS, Ahead, Pass
from ..._ir.graph import call_on_scalars
from ..numpy_ops import NUMPY
from .launch import Addresses, Launcher, Totals, kernel_for
from .threads import Threads


class _Guess(NamedTuple):
    maxima: Totals
    keys: np.ndarray  # A row for each output of `Ahead.key`, and a column for each tensor.

    @classmethod
    def of(cls, ahead: Ahead, totals: Mapping[str, Any]) -> Self:
        maxima = {name: totals[name].copy() for name in ahead.key.inputs}
        return cls(maxima, np.array(list(call_on_scalars(NUMPY, ahead.key, maxima).values())))


class SpeculativeLauncher:
    """A `Launcher` for passes that come in their order, step after step."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._launcher = Launcher(sizes)
        self._zeros = np.zeros(len(sizes), np.int64)
        # By second pass: the maxima of its last run, and what was summed with them for its next.
        self._guesses: dict[Pass, _Guess] = {}
        self._early: dict[Pass, tuple[Ahead, Totals]] = {}

    def prepare(self, sweep: Pass) -> None:
        kernel_for(sweep.ahead.both if sweep.ahead else sweep)

    def run(
        self, sweep: Pass, addresses: Addresses, inputs: Mapping[str, Any], threads: Threads
    ) -> Totals:
        if ahead := sweep.ahead:
            if ahead.second not in self._guesses:
                zeros = dict.fromkeys(ahead.key.inputs, self._zeros)
                self._guesses[ahead.second] = _Guess.of(ahead, zeros)
            guesses = {GUESS + name: x for name, x in self._guesses[ahead.second].maxima.items()}
            totals = self._launcher.run(ahead.both, addresses, {**inputs, **guesses}, threads)
            self._early[ahead.second] = ahead, totals
        elif early := self._early.pop(sweep, None):
            ahead, totals = early
            truth = _Guess.of(ahead, inputs)
            wrong = (self._guesses[sweep].keys != truth.keys).any(axis=0)
            self._guesses[sweep] = truth
            if wrong.any():
                again = self._launcher.run(sweep, addresses, inputs, threads, only=wrong)
                totals = {name: np.where(wrong, again[name], totals[name]) for name in again}
        else:
            totals = self._launcher.run(sweep, addresses, inputs, threads)
        return {name: totals[name] for name, _ in sweep.totals}
