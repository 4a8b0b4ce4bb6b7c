"""Telling gradients that are wrong from gradients that have drifted.

Two ports round differently from the first step on. Their weights drift apart, and their gradients
with them, so a gap is a fault only if it is far larger than the gap between the weights.
"""

import math
from functools import cache

import numpy as np

from lion_conformance._common.arrays import wide
from lion_core import SGD, Clip
from lion_core._reference import as_reals

from ..trace import Loaded, Trace
from . import clipping, layers
from .estimate import estimate
from .gaps import Arrays, Gaps, epsilon, gap, percent, rms, worst
from .layers import Moment, Place
from .pairing import Pairing, weights_before
from .report import SIDES, Finding

#: The relative gap that rounding alone may leave, unless the dtype is so coarse that a few of its
#: spacings are more. Ports of small float32 networks stay below 1e-5.
TOLERANCE = 1e-4
_SPACINGS = 8
#: Long training leaves outliers, weights this many times their matrix's size, and they magnify
#: rounding: float32 is 1e-3 from float64 in the gradients of the published DistilGPT2.
_OUTLIER, _WITH_OUTLIERS = 15, 3e-3
#: A gap between the weights may come back this many times larger in the gradients.
GAIN = 100
#: Or this many times more than it has so far: a network grows more sensitive as it trains.
_GROWTH = 10
#: Rounding can tip a ReLU or a maximum the other way. That changes the gradients behind it by about
#: the root of the weights' gap on average, and now and then by much more. But it is over after a
#: step, and leaves the layers in front of it alone. Up to a drift of `_CLOSE` it also leaves most
#: units of its own layer alone, which gives it away.
_KINKS, _CLOSE = 3, 2e-6
_STEPS_IN_A_ROW = 3
#: The least gap in which the mark of a norm's eps is looked for.
_FAINTEST = 3e-6
_GROSS = 0.5
#: A gradient below this share of the usual one is rounding, as that of an attention key's bias is.
#: So is a vector's below the second, if the two runs' are unrelated: a bias before a batch norm.
_IDLE, _IDLE_VECTOR, _UNRELATED = 1e-5, 1e-3, 0.8
_FLOAT32 = float(np.finfo(np.float32).eps)
_PLAIN = SGD()


class Gradients:
    """The gradients of two runs, compared step by step.

    Attributes:
        gaps: Those of the latest step.
        prepared: Whether they are of the gradients as each rule clips and negates them.
        clips: By side, the clip that its loop was seen to apply, and the other's loop not.
    """

    def __init__(
        self, traces: tuple[Trace, Trace], pairing: Pairing, tolerance: float | None
    ) -> None:
        self._traces, self._pairing, self._tolerance = traces, pairing, tolerance
        self._peak = 0.0  # Near a minimum gradients shrink, but their rounding errors do not.
        self._gain: float = GAIN
        self._has_kinks = False
        self._suspects: dict[str, tuple[int, float, Gaps, Arrays, Arrays]] = {}
        self._forgiven: tuple[int, str] | None = None
        self._blind_from: int | None = None
        self._faint: tuple[str, float] | None = None
        self._idle: set[str] = set()
        self._has_outliers = any(map(_has_outliers, traces[0].start.weights.values()))
        self._grads: tuple[Arrays, Arrays] = {}, {}
        self.gaps, self.prepared = Gaps({}, {}), False
        self.clips: list[Clip | None] = [None, None]

    def measure(self, a: Loaded, b: Loaded) -> dict[str, float]:
        """One loop may clip before the optimizer, and the other in it. The nearest pair counts."""

        def is_nearer(ours: Arrays, theirs: Arrays) -> bool:
            gaps = Gaps(ours, theirs := self._pairing.as_a(theirs))
            if nearer := gaps.overall.relative() < self.gaps.overall.relative():
                self.gaps, self._grads = gaps, (ours, theirs)
            return nearer

        self._grads = a.grads, self._pairing.as_a(b.grads)
        self.gaps, self.prepared = Gaps(*self._grads), False
        if self.gaps.overall.apart and {*_preparations(a).values()} != {*_preparations(b).values()}:
            self.prepared = is_nearer(_prepared(a), _prepared(b))
        for side, loaded in enumerate((a, b)):
            if self.gaps.overall.relative() <= self.tolerance(a, b):
                break
            known = self.clips[side]
            for clip in [known] if known else clipping.loop_clips(loaded.grads):
                by = clipping.preparation(SGD(clip=clip))
                if is_nearer(*(clipping.prepared(run.grads, by) for run in (a, b))):
                    self.clips[side], self.prepared = clip, False
        self._peak = max(self._peak, self.gaps.overall.size)
        self._idle = set(filter(self._is_idle, self.gaps.each))
        return self.gaps.relative(self._peak)

    def _is_idle(self, name: str) -> bool:
        found, size = self.gaps.each[name], self.gaps.overall.size
        is_noise = found.relative() > _UNRELATED and found.apart < _IDLE_VECTOR * size
        return is_noise and all(x[name].ndim <= 1 and x[name].any() for x in self._grads)

    def tolerance(self, a: Loaded, b: Loaded) -> float:
        if self._tolerance is not None:
            return self._tolerance
        least = _WITH_OUTLIERS if self._has_outliers else TOLERANCE
        return max(least, _SPACINGS * epsilon(*a.after.values(), *b.after.values()))

    def drift(self, a: Loaded, b: Loaded) -> float:
        """The gap between the weights that the loss depends on. Adam turns rounding into steps."""
        theirs = self._pairing.as_a(b.before)
        ours = {name: a.before[name] for name in a.before if name in theirs}
        for name in ours.keys() & self._grads[0].keys():
            limit = np.inf if name in self._idle else _IDLE * self.gaps.overall.size
            idle = np.abs(self._grads[0][name]) < limit
            theirs[name] = np.where(idle, ours[name], theirs[name]) if idle.any() else theirs[name]
        return Gaps(ours, theirs).overall.relative()

    def judge(self, a: Loaded, b: Loaded, drift: float, first: bool) -> Finding | None:
        """For the step that was measured last. `drift` is the weights' gap before it."""
        step, tolerance = a.step.number, self.tolerance(a, b)
        if finding := self._lopsided(a, b):
            return finding
        gaps, telling = self.gaps.relative(self._peak), self.gaps.significant(self._peak)
        gaps = {name: found for name, found in gaps.items() if name not in self._idle}
        same_weights = first and not drift
        noise = 0 if same_weights else drift + _FLOAT32
        allowed = tolerance + self._gain * noise
        if allowed >= 1:
            self._blind_from = self._blind_from or step
        seen = step, drift, self.gaps, *self._grads
        if len(telling) > 1 and all(gaps[name] > allowed for name in telling):
            return self._finding(*seen)
        if noise and telling:
            self._gain = max(self._gain, _GROWTH * min(gaps[name] for name in telling) / noise)
        if drift <= _CLOSE and not self._has_kinks:
            apart = (name for name in telling if gaps[name] > tolerance / 10)
            self._has_kinks = any(_is_sparse(*(x[name] for x in self._grads)) for name in apart)
        smooth = drift <= _CLOSE and not self._has_kinks
        allowed += 0 if smooth else _KINKS * math.sqrt(drift + _FLOAT32)
        beyond = {name: gap for name, gap in gaps.items() if gap > allowed}
        at_once = _GROWTH * allowed if smooth else _GROSS
        if beyond and (same_weights or max(beyond.values()) > min(at_once, _GROSS)):
            return self._finding(*seen)
        largest = max((gaps[name] for name in telling), default=0)
        if first and self._tolerance is None and largest > _FAINTEST + GAIN * drift:
            # A convolution's long sums leave more rounding than a faint eps would.
            is_exact = tolerance == TOLERANCE and all(x.ndim < 4 for x in a.after.values())
            place = self._place(*seen) if is_exact else None
            if place and place.is_norm:  # Rounding does not look like that.
                return self._finding(*seen)
            if largest > TOLERANCE / 10 and tolerance <= _WITH_OUTLIERS and not self._has_kinks:
                self._faint = max(telling, key=gaps.__getitem__), largest

        for name in self._suspects.keys() - beyond.keys():
            self._forgiven = self._forgiven or (self._suspects[name][0], name)
        self._suspects = {name: self._suspects.get(name, seen) for name in beyond}
        lasting = (x for x in self._suspects.values() if step - x[0] + 1 >= _STEPS_IN_A_ROW)
        return next((self._finding(*x) for x in lasting), None)

    def notes(self) -> list[str]:
        notes = []
        open_ended = ((seen[0], name) for name, seen in self._suspects.items())
        if kink := self._forgiven or next(open_ended, None):
            notes.append(
                f"At step {kink[0]} the gradient of {kink[1]!r} differed briefly, "
                "as it does when rounding tips a ReLU or a maximum the other way."
            )
        if self._faint:
            notes.append(
                f"From the start the gradient of {self._faint[0]!r} differs by "
                f"{percent(self._faint[1])}. Rounding can do that, but so can a small fault near "
                "it, such as another form of GELU. Runs in float64 would tell."
            )
        if self._blind_from:
            notes.append(
                f"From step {self._blind_from} on the weights are so far apart that a fault in the "
                "gradients would not show."
            )
        return notes

    def _lopsided(self, a: Loaded, b: Loaded) -> Finding | None:
        """A gradient that only one side has. None is as good as zeros."""
        for side, (own, other) in enumerate((self._grads, self._grads[::-1])):
            for name in self._pairing.links:
                if name in other and name not in own and np.any(as_reals(other[name])):
                    summary = f"{SIDES[side]} has no gradient for {name!r}"
                    return Finding("gradients", a.step.number, name, summary, "The other has one.")
        return None

    def _finding(self, step: int, drift: float, gaps: Gaps, a: Arrays, b: Arrays) -> Finding:
        relative = gaps.relative(self._peak)
        name = worst({n: 0 if n in self._idle else found for n, found in relative.items()})
        finite = [bool(np.isfinite(wide(grads[name])).all()) for grads in (a, b)]
        if finite[0] != finite[1]:
            side = SIDES[finite.index(False)]
            summary = f"the gradient of {name!r} is not finite in {side}"
            return Finding("gradients", step, name, summary, "The other's is finite.", side)
        weights = f"weights that differ by {percent(drift)}" if drift else "the same weights"
        message = (
            f"From {weights}, the gradients differ by {percent(gaps.overall.relative())}, "
            f"and those of {name!r} by {percent(gaps.each[name].relative())}."
        )
        if factor := _common_factor({n: a[n] for n in relative}, b, gaps):
            summary = f"the loss's scale, as B's gradients are {factor:.5g} times A's"
            message += " Look at a sum in place of a mean, at accumulation, and at loss scaling."
            return Finding("gradients", step, name, summary, message)
        for odd in self._pairing.odd_squares():
            if relative.get(odd, 0) > _GROSS and gaps.each[odd].relative() > 1:
                summary = f"{odd!r} is transposed in one of the models"
                message += f" The square {odd!r} is not laid out like the other matrices."
                return Finding("weights", step, odd, summary, message, layer=layers.layer_of(odd))
        place = self._place(step, drift, gaps, a, b)
        message += f" {place.evidence}"
        if relative[name] < _WITH_OUTLIERS and self._tolerance is None and not place.is_norm:
            message += (
                " Rounding alone can do that in a pretrained model, or on inputs that are far from "
                f"centred: then give --tolerance {_WITH_OUTLIERS:g}."
            )
        return Finding("gradients", step, name, place.summary, message, layer=place.layer)

    def _place(self, step: int, drift: float, gaps: Gaps, *grads: Arrays) -> Place:
        def moment(side: int, number: int) -> Moment:
            trace = self._traces[side]
            as_a = self._pairing.as_a if side else dict
            own = grads[side] if number == step else as_a(trace.step(number).grads)
            return Moment(as_a(weights_before(trace, number)), own)

        common = range(step, min(step + 3, *(trace.numbers.stop for trace in self._traces)))
        steps = [(moment(0, number), moment(1, number)) for number in common]
        own = {
            name: found.relative()
            for name, found in gaps.each.items()
            if found.size > _IDLE_VECTOR / 10 * gaps.overall.size and name not in self._idle
        }
        ordered = layers.by_layer(self._pairing.order, *steps[0])
        with np.errstate(all="ignore"):
            proven = layers.locate(ordered, *steps[0], drift)
            return proven or estimate(ordered, steps, own or gaps.relative())


def _has_outliers(weight: np.ndarray) -> bool:
    size = np.abs(wide(weight)) if weight.ndim > 1 else np.zeros(0)
    return bool(size.max(initial=0) > _OUTLIER * rms(size[size > 0]))


def _is_sparse(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether many elements differ by far less than the tensors do."""
    limit, a, b = gap(a, b).relative() / 30, wide(a), wide(b)
    with np.errstate(all="ignore"):
        return a.size == b.size and bool(np.sum(abs(a - b) < limit * abs(a)) > np.sum(a != 0) / 4)


def _common_factor(a: Arrays, b: Arrays, gaps: Gaps) -> float | None:
    """The multiple of A's gradients that B's are, if they are one."""
    pairs = [(a[name], b[name]) for name in a if a[name].dtype.kind == b[name].dtype.kind]
    with np.errstate(all="ignore"):
        factor = np.sum([wide(x) @ wide(y) for x, y in pairs])
        factor /= np.sum([wide(x) @ wide(x) for x, _ in pairs])
        left = Gaps({name: factor * x for name, x in a.items()}, b).overall.relative()
    return float(factor) if np.isfinite(factor) and left <= gaps.overall.relative() / 100 else None


def _preparations(loaded: Loaded) -> dict[str, SGD]:
    of = cache(clipping.preparation)
    return {name: of(loaded.step.entries[name].rule or _PLAIN) for name in loaded.grads}


def _prepared(loaded: Loaded) -> Arrays:
    rules = _preparations(loaded)
    prepared: dict[str, np.ndarray] = {}
    for rule in set(rules.values()):
        grads = {name: loaded.grads[name] for name, own in rules.items() if own == rule}
        prepared |= clipping.prepared(grads, rule)
    return {name: prepared[name] for name in loaded.grads}
