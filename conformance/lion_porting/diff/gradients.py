"""Telling gradients that are wrong from gradients that differ by rounding and drift.

A fault in the data, the model or the loss reaches every gradient, so the nearest one is held to
the noise. Single ones get more room: rounding can tip a ReLU or a maximum the other way, which
changes the gradients behind it by about the root of the noise, and now and then by much more.
"""

import math
from functools import cache

import numpy as np

from lion_conformance._common.arrays import norm
from lion_core import SGD, Clip
from lion_core._util.tiles import tiles

from ..trace import Loaded
from . import clipping
from .forward import GAIN, Passes
from .gaps import FLOAT32, FLOOR, Arrays, Gaps, mapped, percent, worst
from .pairing import Pairing, layer_of, layer_scales
from .report import SIDES, Finding

#: The relative gap that rounding alone may leave, unless the dtype is so coarse that a few of its
#: spacings are more. Ports of small float32 networks stay below 1e-5.
_TOLERANCE, _SPACINGS = 1e-4, 8
#: Long training leaves outliers, weights this many times their matrix's size, and they magnify
#: rounding: float32 is 1e-3 from float64 in the gradients of the published DistilGPT2.
_OUTLIER, _WITH_OUTLIERS = 15, 3e-3
#: Of the noise's root: for one step, but at most `_GROSS`, and for several steps in a row.
_TIPPED, _GROSS, _LASTING, _STEPS_IN_A_ROW = 100, 0.5, 3, 3
_PLAIN = SGD()


class Gradients:
    """The gradients of two runs, compared step by step.

    Attributes:
        gaps: Those of the latest step.
        relative: The same, each against the largest gradient of its layer. That of a bias before a
            batch norm is nothing but rounding error, and so differs entirely. Those are `idle`.
        prepared: Whether they are of the gradients as each rule clips and negates them.
        clips: By side, the clip that its loop was seen to apply, and the other's loop not.
        blind_from: The first step at which the noise would hide any fault.
    """

    def __init__(self, start: Arrays, pairing: Pairing, tolerance: float | None) -> None:
        self._pairing, self._given = pairing, tolerance
        self._least = _WITH_OUTLIERS if any(map(_has_outliers, start.values())) else _TOLERANCE
        self._peak = 0.0  # Near a minimum gradients shrink, but their rounding errors do not.
        self._earlier = 0.0  # The nearest gradients' gap in the step before.
        self._streaks: dict[str, tuple[int, Finding]] = {}
        self._grads: tuple[Arrays, Arrays] = {}, {}
        self.gaps, self.prepared = Gaps({}, {}), False
        self.relative: dict[str, float] = {}
        self.idle: set[str] = set()
        self.clips: list[Clip | None] = [None, None]
        self.blind_from: int | None = None

    def tolerance(self, epsilon: float) -> float:
        return max(self._least, _SPACINGS * epsilon) if self._given is None else self._given

    def measure(self, a: Loaded, b: Loaded) -> None:
        """One loop may clip before the optimizer, and the other in it. The nearest pair counts."""

        def is_nearer(ours: Arrays, theirs: Arrays) -> bool:
            gaps = Gaps(ours, theirs := self._pairing.as_a(theirs))
            if nearer := gaps.overall.relative() < self.gaps.overall.relative() / 2:
                self.gaps, self._grads = gaps, (ours, theirs)
            return nearer

        self._grads = a.grads, self._pairing.as_a(b.grads)
        self.gaps, self.prepared = Gaps(*self._grads), False
        rules = [_preparations(loaded) for loaded in (a, b)]
        if self.gaps.overall.apart and {*rules[0].values()} != {*rules[1].values()}:
            self.prepared = is_nearer(*map(clipping.prepared, (a, b), rules))
        for side, loaded in enumerate((a, b)):
            if self.gaps.overall.relative() <= self.tolerance(0):
                break
            known = self.clips[side]
            for clip in [known] if known else clipping.loop_clips(loaded):
                by = clipping.preparation(SGD(clip=clip))
                if is_nearer(*(clipping.prepared(x, dict.fromkeys(x.grads, by)) for x in (a, b))):
                    self.clips[side], self.prepared = clip, False
        self._peak = max(self._peak, self.gaps.overall.size)
        scales = layer_scales(self.gaps, FLOOR * self._peak)
        self.relative = {name: x.relative(scales[name]) for name, x in self.gaps.each.items()}
        self.idle = {name for name, x in self.gaps.each.items() if x.size <= FLOOR * scales[name]}

    def judge(self, a: Loaded, b: Loaded, weights: Gaps, passes: Passes) -> Finding | None:
        """For the step that was measured last. `weights` are those before it."""
        step, tolerance = a.step.number, self.tolerance(max(weights.epsilon, passes.epsilon))
        furthest = max(self.relative.values(), default=0.0)
        if finding := passes.fault(furthest <= tolerance, furthest):
            return self._with_tensor(finding) or finding
        if finding := self._lopsided(step):
            return finding
        drift = max(
            (x for name, x in weights.relative().items() if name not in self.idle), default=0
        )
        noise = passes.noise if passes.compared else GAIN * weights.overall.relative() + FLOAT32
        large = (x for x in self.gaps.significant(self._peak) if x not in self.idle)
        nearest = min(
            (self.gaps.each[name].relative(self._peak / GAIN) for name in large), default=0
        )
        allowed = tolerance + GAIN * (noise + self._earlier)
        self._earlier = nearest
        if allowed >= 1:
            self.blind_from = self.blind_from or step
        if nearest > allowed and (finding := self._in_all(step, passes)):
            return finding
        room = tolerance + GAIN * (noise + drift + (self._given is None) * self._least)
        if furthest > room + min(_TIPPED * math.sqrt(noise), _GROSS):
            return self._in_some(step, passes)
        beyond = (n for n, x in self.relative.items() if x > room + _LASTING * math.sqrt(noise))
        found = cache(lambda: self._in_some(step, passes))
        streaks = {name: self._streaks.get(name) or (0, found()) for name in beyond}
        self._streaks = {name: (count + 1, first) for name, (count, first) in streaks.items()}
        return next((x for count, x in self._streaks.values() if count >= _STEPS_IN_A_ROW), None)

    def _with_tensor(self, finding: Finding) -> Finding | None:
        """A module's weight names it in JSON and in the plot. It may also be the cause."""
        own = [name for name in self.relative if layer_of(name) == finding.layer]
        for name in filter(own.__contains__, self._pairing.odd_squares()):
            return self._transposed(finding, name)
        return finding._replace(tensor=own[0] if own else worst(self.relative))

    def _transposed(self, finding: Finding, name: str) -> Finding:
        summary = f"{name!r} is transposed in one of the models"
        message = f"{finding.message} The square {name!r} is not laid out like the other matrices."
        return Finding("weights", finding.step, name, summary, message, layer=layer_of(name))

    def _lopsided(self, step: int) -> Finding | None:
        """A gradient that only one side has. None is as good as zeros."""
        for side, (own, other) in enumerate((self._grads, self._grads[::-1])):
            for name in self._pairing.links:
                if name in other and name not in own and norm(other[name]):
                    summary = f"{SIDES[side]} has no gradient for {name!r}"
                    return _finding(step, name, summary, "The other has one.", "backward")
        for name in (name for name, found in self.gaps.each.items() if found.apart == math.inf):
            finite = [math.isfinite(norm(grads[name])) for grads in self._grads]
            if finite[0] != finite[1]:
                who = SIDES[finite.index(False)]
                summary = f"the gradient of {name!r} is not finite in {who}"
                return Finding("gradients", step, name, summary, "The other's is finite.", who)
        return None

    def _in_all(self, step: int, passes: Passes) -> Finding | None:
        """None if a tipped ReLU may have done it, as behind a frozen head."""
        name, losses, agree = worst(self.relative), passes.losses(), passes.losses_agree()
        message = self._evidence(name, passes)
        if factor := self._common_factor():
            is_loss = not losses or math.isclose(losses[1], factor * losses[0], rel_tol=FLOOR)
            is_loss = is_loss and not (agree and abs(factor - 1) < 2 * FLOOR)
            what = "loss's" if is_loss else "gradients'"
            summary = f"the {what} scale, as B's gradients are {factor:.5g} times A's"
            message += " Look at a sum in place of a mean, at accumulation, and at loss scaling."
            return _finding(step, name, summary, message, "loss" if is_loss else "backward")
        if losses and not agree:
            message += f" The loss is {losses[0]:.7g} in A and {losses[1]:.7g} in B."
            return _finding(step, name, "the loss or its labels", message, "loss")
        if passes.compared and not losses:
            message += " A trace lacks the loss, which `observe` would add."
            return _finding(step, name, "the loss, its labels or the backward pass", message, None)
        return None if agree else self._in_some(step, passes)

    def _in_some(self, step: int, passes: Passes) -> Finding:
        name = worst(self.relative)
        summary = f"the gradients, most of all that of {name!r}"
        finding = _finding(step, name, summary, self._evidence(name, passes), None)
        if passes.compared:
            return finding
        held = filter(self.gaps.each.__contains__, self._pairing.odd_squares())
        odd = (x for x in held if x not in self.idle and self.gaps.each[x].relative() > 1)
        if (square := next(odd, None)) is not None:
            return self._transposed(finding, square)
        advice = " To tell data, model and loss apart, both traces need sketches of one batch."
        return finding._replace(message=finding.message + advice)

    def _evidence(self, name: str, passes: Passes) -> str:
        agreeing = (
            "The forward passes and the losses" if passes.losses_agree() else "The forward passes"
        )
        return f"{agreeing} agree within rounding. " * passes.compared + (
            f"The gradients differ by {percent(self.gaps.overall.relative())}, "
            f"and those of {name!r} by {percent(self.gaps.each[name].relative())}."
        )

    def _common_factor(self) -> float | None:
        """The multiple of A's gradients that B's are, if they are one."""
        a, b = self._grads
        if not math.isfinite(factor := self.gaps.overall.factor):
            return None
        left = Gaps(mapped(a, lambda name, x: factor * x), b).overall.relative()
        spacings = _SPACINGS * self.gaps.epsilon
        return factor if left <= self.gaps.overall.relative() * max(FLOOR, spacings) else None


def _finding(step: int, name: str, summary: str, message: str, part: str | None) -> Finding:
    return Finding("gradients", step, name, summary, message, part=part)


def _has_outliers(weight: np.ndarray) -> bool:
    if weight.ndim < 2 or not weight.size:
        return False
    parts = [
        (np.abs(weight[tile]).max(), np.count_nonzero(weight[tile]))
        for tile in tiles(weight.shape, False)
    ]
    top, count = float(max(x[0] for x in parts)), sum(x[1] for x in parts)
    return top * math.sqrt(count) > _OUTLIER * norm(weight)


def _preparations(loaded: Loaded) -> dict[str, SGD]:
    of = cache(clipping.preparation)
    return {name: of(loaded.step.entries[name].rule or _PLAIN) for name in loaded.grads}
