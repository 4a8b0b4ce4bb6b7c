"""What training does to an optimizer beside giving it numbers. None of it may change a value."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from lion_core import Rule
from lion_core._frontend import program_for, reads_shapes

from ..._common.arrays import Tensors, same
from ..._common.drivers.base import Driver, Start
from ..._common.targets.target import Target
from ..vectors import streams
from ..vectors.streams import Stream
from .outcome import Differs, Outcome
from .probes import LARGE_LR, Trial, probe

#: By name, what each catches.
CATCHES = {
    "weight-decay": "A weight decay that is ignored, or applied in another place.",
    "large-tensor": "Another path for large tensors, or a chunk that is skipped.",
    "strided": "A flat view that is a copy, or memory that is taken to be contiguous.",
    "many-tensors": "A batch of tensors that is cut short.",
    "missing-gradients": "A tensor without a gradient that moves, or disturbs the others.",
    "groups": "A setting that is read from the defaults, or from another group.",
    "save-and-load": "State that is kept outside of what is saved.",
}

_DECAY, _CROWD = 0.1, 400
_LARGE = {"weight": (131, 8009), "bias": (7,)}  # More than 2**20 elements, in no round number.
_PAUSE_AT, _RELOAD_AT = 3, 6


def situations(target: Target, rule: Rule, driver: Driver) -> Iterator[Trial]:
    """Those that there are in the framework of the target's `driver`."""
    usual = streams.random("situations", steps=8)
    among = partial(_Among, 0.0 if rule.clip else 0.25)  # Zeros add nothing to a global norm.

    def trial(name: str, without: str, start: Start, stream: Stream = usual) -> Trial:
        plain = Trial(probe(rule, name, "", _contiguous(stream)), target.start)
        return Trial(probe(rule, name, CATCHES[name], stream), start, lambda _: plain, without)

    if not rule.weight_decay and "weight_decay" in target.settings:
        stream = usual.with_changing_lr(LARGE_LR) if driver.takes_lr else usual
        decayed = rule.replace(weight_decay=_DECAY)
        found = trial("weight-decay", "without decay", target.under(decayed).start, stream)
        yield found._replace(vector=probe(decayed, "weight-decay", found.vector.catches, stream))

    def small_part(failure: Outcome) -> Trial:
        at = failure.difference
        row, column = at.element if at and at.tensor == "weight" else (0, 0)
        stream, part = _large(), np.s_[..., row : row + 1, column : column + 100]
        params = {**stream.params, "weight": stream.params["weight"][part]}
        grads = {**stream.grads, "weight": stream.grads["weight"][part]}
        return Trial(probe(rule, "", "", replace(stream, params=params, grads=grads)), target.start)

    large = trial("large-tensor", "on a small part of that tensor", target.start, _large())
    yield large._replace(control=small_part)
    if driver.framework in ("numpy", "torch"):
        yield trial("strided", "on contiguous tensors", target.start, _strided(rule))
    if driver.framework == "torch":
        crowd = {f"extra_{at}": range(1, 3) for at in range(_CROWD)}
        start = partial(among, target.start, crowd)
        yield trial("many-tensors", "with only two tensors", start, replace(usual, steps=2))
    if driver.framework in ("keras", "torch"):
        extras = {"frozen": range(0), "early": range(1, 4), "late": range(5, usual.steps + 1)}
        start = partial(among, target.start, extras, pauses=_can_pause(rule, driver))
        yield trial("missing-gradients", "while every tensor has a gradient", start)
    if grouped := target.in_groups(driver):
        extras = dict.fromkeys(("first", "last"), range(1, usual.steps + 1))
        yield trial("groups", "in a single group", partial(among, grouped, extras))
    if driver.framework != "numpy":
        yield trial("save-and-load", "without saving and loading", partial(_Reloaded, target.start))


@cache
def _large() -> Stream:
    return streams.random("large tensor", steps=2, shapes=_LARGE)


def _strided(rule: Rule) -> Stream:
    """A transposed matrix, and a kernel with its channels last. Autograd gives gradients alike."""
    orders = {"weight": (1, 0), "kernel": (0, 2, 3, 1), "bias": (0,)}
    kernel = {} if reads_shapes(rule) else {"kernel": (2, 3, 4, 5)}  # torch's Muon takes none.
    stream = streams.random("strided", steps=3, shapes={**streams.SHAPES, **kernel})
    for name in stream.params:
        order = orders[name]
        for arrays, axes in ((stream.params, order), (stream.grads, (0, *np.add(order, 1)))):
            arrays[name] = arrays[name].transpose(axes).copy().transpose(np.argsort(axes))
    return stream


def _contiguous(stream: Stream) -> Stream:
    params, grads = (
        {name: np.asarray(x, order="C") for name, x in arrays.items()}
        for arrays in (stream.params, stream.grads)
    )
    return replace(stream, params=params, grads=grads)


def _can_pause(rule: Rule, driver: Driver) -> bool:
    """Whether a step without a tensor's gradient leaves its later steps as they were."""
    counts = rule.dialects[rule.like].counts if rule.like else "state"
    by_tensor = driver.framework == "torch" and counts != "group"
    return not rule._has_schedule and (by_tensor or not program_for(rule, "float32").reads("count"))


class _Among(Driver):
    """The tensors come after extra ones, which have the gradient `grad` at the given steps.

    The extra ones are only held to staying where they are while they have none. With `pauses`,
    they also take a step on their own.
    """

    def __init__(
        self,
        grad: float,
        start: Start,
        extras: dict[str, range],
        params: Tensors,
        pauses: bool = False,
    ) -> None:
        self._grad, self._extras, self._pauses, self._step = grad, extras, pauses, 0
        self._values = {name: np.full((2, 3), 0.5, np.float32) for name in extras} | params
        self._driver = start(self._values)
        self.framework = self._driver.framework

    def step(self, grads: Tensors, lr: float | None) -> None:
        self._step += 1
        due = (name for name, steps in self._extras.items() if self._step in steps)
        extra = {name: np.full_like(self._values[name], self._grad) for name in due}
        for given in [extra] * (self._pauses and self._step == _PAUSE_AT) + [extra | grads]:
            self._driver.step(given, lr)
            before, self._values = self._values, self._driver.params()
            for name in before:
                if name not in given and not same(before[name], self._values[name]).all():
                    raise Differs(f"step {self._step}: {name!r} has no gradient, but it changed")

    def params(self) -> Tensors:
        return {name: x for name, x in self._values.items() if name not in self._extras}


class _Reloaded(Driver):
    """In the middle of the run, a fresh optimizer takes over from the saved state."""

    def __init__(self, start: Start, params: Tensors) -> None:
        self._start, self._driver, self._step = start, start(params), 0
        self.framework = self._driver.framework

    def step(self, grads: Tensors, lr: float | None) -> None:
        self._step += 1
        if self._step == _RELOAD_AT:
            saved, self._driver = self._driver.save(), self._start(self._driver.params())
            self._driver.load(saved)
        self._driver.step(grads, lr)

    def params(self) -> Tensors:
        return self._driver.params()
