"""From what was watched to a verdict. A cause is named only after it has been checked."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from lion_core import Muon, Rule
from lion_core._util.dtypes import HALF, working

from .. import fit
from ..differences import differences
from ..fit.candidates import variants
from . import measuring, shared
from .measuring import Estimate, Reading, factors, fits, ulp
from .verdict import Verdict
from .watching import UNGROUPED, Watched

#: A factor passes if it is surely within the first of 1, and fails if surely beyond the second.
_PASS, _FAIL = 0.05, 0.02
#: The share of a tensor's steps that rounding may lose.
_LOST = 0.25
#: For so many tensors of one rule other formulas are sought. The rest try those that were found.
_SEARCHES = 2
_ANOTHER = "another formula"


def judge(tensors: Mapping[str, Watched]) -> dict[str, Verdict]:
    with np.errstate(all="ignore"):
        readings = {n: Reading.joined(x.readings()) for n, x in tensors.items() if x.taken}
        halves = [
            (reading, tensors[name].dtype, _declared(tensors[name]))
            for name, reading in readings.items()
            if tensors[name].dtype in HALF
        ]
        judge = _Judge(measuring.is_stochastic(halves))
        return {name: judge.verdict(x, readings.get(name)) for name, x in tensors.items()}


def _declared(tensor: Watched) -> float:
    """The factor on `Reading.decay` that the rule stands for."""
    return float(bool(tensor.weight_decay))


class _Judge:
    """It holds what tensors share: how the run rounds, and the formulas found so far."""

    def __init__(self, is_stochastic: bool | None) -> None:
        self._is_stochastic = is_stochastic
        self._rivals: dict[Rule, list[Rule]] = {}
        self._searches = Counter[Rule]()

    def verdict(self, tensor: Watched, reading: Reading | None) -> Verdict:
        verdict, rule = Verdict(), tensor.rule
        if isinstance(rule, Rule):
            lr = tensor.taken[-1].lr if tensor.taken else rule.lr
            verdict.declared = f"{rule._name} {lr:.3g}/{rule.weight_decay:.3g}"
        if not tensor.is_finite:
            verdict.faults.append("it has values that are not finite, or its gradient or state has")
            return verdict
        if rule == UNGROUPED:
            verdict.declared = "in no group"
            if tensor.follows_gradient:
                verdict.faults.append(f"{UNGROUPED}, so its gradient is added to it unchanged")
            elif tensor.has_moved:
                verdict.unjudged.append(f"{UNGROUPED}, but something else moves it")
            else:
                verdict.faults.append(f"{UNGROUPED}, so it is never trained")
            return verdict
        if reading is None or not len(reading.moved):
            verdict.unjudged += [*tensor.obstacles] or ["no step of it was seen with an lr above 0"]
            return verdict
        verdict.unjudged += [x for x in tensor.obstacles if x != "it had no gradient"]
        if cause := shared.fault(tensor):  # The step reads their new values, so it is off too.
            verdict.observed, verdict.faults = _ANOTHER, [cause]
        else:
            self._steps(verdict, tensor, reading)
        return verdict

    def _steps(self, verdict: Verdict, tensor: Watched, reading: Reading) -> None:
        rule, dtype, declared = tensor.taken[-1].rule, tensor.dtype, _declared(tensor)
        if tensor.mistakes:
            named = [x for x in tensor.mistakes if x[0] != _ANOTHER] or tensor.mistakes
            verdict.observed, cause = Counter(named).most_common(1)[0][0]
            verdict.faults.append(cause)
            return
        bias = 0.008 * any(taken.in_half for taken in tensor.taken)
        if is_muon := isinstance(rule, Muon):
            bias = 0.01 + 0.08 / min(n for n in (*tensor.form.shape, 64) if n > 1)
        lr, decay = factors(reading, dtype, bool(self._is_stochastic) and dtype in HALF, bias)
        if not (is_muon or fits(reading, dtype, 1, declared)):
            is_scaled = fits(reading, dtype, lr.value, decay.value)
            # Two wrong factors may be one wrong option. So may any decay that is no plain term.
            is_twice_wrong = lr.differs(1, _FAIL) and decay.differs(declared, _FAIL)
            is_doubtful = not is_scaled or is_twice_wrong or rule.decay == "l2"
            rival = self._rival(tensor, search=not is_scaled) if is_doubtful else None
            if rival or not is_scaled:
                verdict.observed, cause = _described(rule, rival)
                verdict.faults.append(cause)
                return
        verdict.observed = rule._name
        if dtype in HALF and self._rounding(verdict, tensor, reading):
            return
        _lr(verdict, tensor, lr)
        _decay(verdict, tensor, lr, decay)

    def _rounding(self, verdict: Verdict, tensor: Watched, reading: Reading) -> bool:
        """Whether so much is lost that nothing else can be measured."""
        if self._is_stochastic:
            verdict.lost = 0.0
            return False
        lost = measuring.lost_share(reading, _declared(tensor))
        is_sure = tensor.rounds_to_nearest or (
            tensor.rounds_to_nearest is not None and self._is_stochastic is False
        )
        verdict.lost = lost if is_sure else None
        if lost >= _LOST and is_sure:
            verdict.faults.append(f"its steps are lost to rounding: {tensor.dtype} is too coarse")
        elif lost >= _LOST:
            verdict.unjudged.append(f"its steps are too small to show in {tensor.dtype}")
        return lost >= _LOST

    def _rival(self, tensor: Watched, search: bool) -> Rule | None:
        """A rule that does explain the steps."""
        if not tensor.is_sampled:
            return None
        rule = tensor.taken[-1].rule
        known = self._rivals.setdefault(rule, [])
        self._searches[rule] += 1
        new = _rivals(tensor, search) if self._searches[rule] <= _SEARCHES else ()
        for rival in chain(known, new):
            with suppress(TypeError, ValueError):  # It may need whole tensors.
                reading = Reading.joined(tensor.readings(partial(_instead, rival)))
                if fits(reading, tensor.dtype, 1, bool(rival.weight_decay)):
                    known += [rival] * (rival not in known)
                    return rival
        return None


def _instead(rival: Rule, declared: Rule) -> Rule:
    return rival


def _rivals(tensor: Watched, search: bool) -> Iterator[Rule]:
    rule = tensor.taken[-1].rule
    if rule.weight_decay:
        yield from (rule.replace(weight_decay=times * rule.weight_decay) for times in (2, 0))
    yield from (other for _, other in variants(rule))
    if search and tensor.taken[0].updates == 0 and tensor.dtype not in HALF:
        steps = [fit.Step({"x": x.grad}, {"x": x.after}, x.lr) for x in tensor.taken]
        run = fit.Run({"x": tensor.taken[0].before}, steps)
        with suppress(ValueError):
            found = fit.fit([run], known={"clip": rule.clip, "no_decay": None})
            yield from [found.rule.replace(lr=rule.lr)] * found.explains


def _described(rule: Rule, rival: Rule | None) -> tuple[str, str]:
    """What was observed, and the cause."""
    cause = f"its steps follow another formula than the declared {rule._name}"
    if rival is None:
        return _ANOTHER, cause
    found: dict[str, Any] = {x.setting: x for x in differences(rule, rival)}
    if found.keys() == {"weight_decay"} and rule.weight_decay:
        return rule._name, _wrong_decay(rival.weight_decay / rule.weight_decay)
    if not found or "rule" in found:
        return rival._name, f"{cause}: they fit {rival}"
    changes = ", ".join(f"{name}={x.b!r} in place of {x.a!r}" for name, x in found.items())
    return f"another {rule._name}", f"{cause}: they fit {changes}"


def _lr(verdict: Verdict, tensor: Watched, lr: Estimate) -> None:
    if lr.differs(1, _FAIL):
        times = f"its lr is {_shown(lr)} times the declared one"
        verdict.faults.append(times if tensor.has_moved else "it has a gradient, but never moves")
    elif not lr.is_within(1, _PASS):
        verdict.unjudged.append(
            f"its steps are too small or too few to measure its lr to {_PASS:.0%}"
        )
        return
    verdict.lr = lr.value * tensor.taken[-1].lr


def _decay(verdict: Verdict, tensor: Watched, lr: Estimate, own: Estimate) -> None:
    """A wrong lr may or may not scale the decay too, and is one fault either way."""
    rule, declared = tensor.taken[-1].rule, _declared(tensor)
    unit, loop = tensor.weight_decay or 1.0, _in_loop(tensor)
    if loop is None:
        verdict.unjudged.append("something other than a decay changes it between steps")
        loop = Estimate(0.0, 0.0)
    total = Estimate(own.value + loop.value / unit, own.reach + loop.reach / unit)
    scaled = Estimate(total.value, total.reach + lr.reach)
    margin = _FAIL if declared else 1e-4
    if declared and lr.differs(1, _FAIL) and not scaled.differs(lr.value, margin):
        verdict.decay = unit if total.reach < _PASS else None
        return
    if loop.value and declared and (own.differs(0, margin) or rule.decay == "l2"):
        verdict.faults.append(
            "its weight decay is applied twice: by the optimizer, and in the loop"
        )
    elif declared and total.value < 1 and total.differs(1, margin) and _is_lost(tensor):
        verdict.faults.append(f"its weight decay is lost to rounding: {tensor.dtype} is too coarse")
    elif total.differs(declared, margin):
        place = " in the loop" * bool(loop.value)
        undeclared = f"it has a weight decay of {_shown(total)}{place}, and declares none"
        verdict.faults.append(_wrong_decay(total) if declared else undeclared)
    elif not total.is_within(declared, _PASS):
        verdict.unjudged.append(f"its weight decay is too small to measure to {_PASS:.0%}")
        return
    verdict.decay = total.value * unit if declared or total.differs(0, margin) else 0.0


def _is_lost(tensor: Watched) -> bool:
    """Whether the declared decay alone, rounded to nearest, would leave many weights unmoved."""
    share = max(x.lr * x.rule.weight_decay for x in tensor.taken)
    is_small = share < ulp(np.ones(1), tensor.dtype)[0] / 2
    return bool(is_small and tensor.rounds_to_nearest)


def _wrong_decay(factor: Estimate | float) -> str:
    factor = factor if isinstance(factor, Estimate) else Estimate(factor, 0.0)
    if not factor.differs(2, _FAIL):
        return "its weight decay is applied twice in the optimizer's step"
    if not factor.differs(0, _FAIL):
        return "its weight decay is not applied"
    return f"its weight decay is {_shown(factor)} times the declared one"


def _in_loop(tensor: Watched) -> Estimate | None:
    """The weight decay between steps, by either step's lr. None if that is not what happens."""
    shrink, lrs, dtype = 0.0, np.zeros(2), tensor.first.real.dtype.name
    eps = float(np.finfo(working(dtype)).eps)  # XLA may fuse the addition of an update, or not.
    for after, before, *both in tensor.gaps:
        share = (after - before) @ after / (after @ after or 1)
        share = share if abs(share) > eps / 4 else 0.0
        left = abs(before - (1 - share) * after)
        if share < 0 or np.any(left > 2 * ulp(after, dtype) + eps * abs(after).max()):
            return None
        shrink, lrs = shrink + share, lrs + both
    if not shrink:
        return Estimate(0.0, 0.0)
    if not lrs.all():
        return None
    decays = shrink / lrs
    rounding = len(tensor.gaps) * ulp(np.ones(1), tensor.dtype)[0] / 2 / lrs.min()
    return Estimate(float(decays.mean()), float(np.ptp(decays) / 2 + rounding))


def _shown(x: Estimate) -> str:
    """With no more digits than are sure, so that tensors with one fault have one sentence."""
    if x.reach < 0.005 * abs(x.value):
        return f"{x.value:.3g}"
    return f"about {x.value:.{3 if 1 < x.value < 1.5 else 2}g}"
