"""A norm in one pass over memory in place of two.

Its first pass finds the largest magnitude, and its second sums the squares, scaled by that
magnitude's power of two. That power is mostly the last step's, so the first pass sums with it. The
second then runs only on the tensors for which that was wrong, and the totals are always the same.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._numpy_ops import NUMPY
from .._passes import GUESS, Ahead, Pass
from .._program import call_on_scalars
from .launch import Addresses, Launcher, Totals, kernel_for


class GuessingLauncher:
    """A `Launcher` for passes that come in their order, step after step."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._launcher = Launcher(sizes)
        self._zeros = np.zeros(len(sizes), np.int64)
        # By second pass: its last step's maxima with their keys, and what was summed with them.
        self._guesses: dict[Pass, tuple[Totals, np.ndarray]] = {}
        self._early: dict[Pass, tuple[Ahead, Totals]] = {}

    def prepare(self, sweep: Pass) -> None:
        kernel_for(sweep.ahead.both if sweep.ahead else sweep)

    def run(
        self, sweep: Pass, addresses: Addresses, inputs: Mapping[str, Any], threads: int
    ) -> Totals:
        if ahead := sweep.ahead:
            if ahead.second not in self._guesses:
                self._guess(ahead, dict.fromkeys(ahead.key.inputs, self._zeros))
            guesses = {GUESS + name: x for name, x in self._guesses[ahead.second][0].items()}
            totals = self._launcher.run(ahead.both, addresses, {**inputs, **guesses}, threads)
            self._early[ahead.second] = ahead, totals
        elif early := self._early.pop(sweep, None):
            ahead, totals = early
            guessed = self._guesses[sweep][1]
            wrong = (guessed != self._guess(ahead, inputs)).any(axis=0)
            if wrong.any():
                again = self._launcher.run(sweep, addresses, inputs, threads, only=wrong)
                totals = {name: np.where(wrong, again[name], totals[name]) for name in again}
        else:
            totals = self._launcher.run(sweep, addresses, inputs, threads)
        return {name: totals[name] for name, _ in sweep.totals}

    def _guess(self, ahead: Ahead, totals: Mapping[str, Any]) -> np.ndarray:
        """Take these maxima as the next guesses, and return their keys."""
        maxima = {name: totals[name] for name in ahead.key.inputs}
        keys = np.array(list(call_on_scalars(NUMPY, ahead.key, maxima).values()))
        self._guesses[ahead.second] = maxima, keys
        return keys
