"""The walk over two traces. Within a step, causes are tried in the order in which they act."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from lion_core import Rule
from lion_core._define.slot import with_weights
from lion_core._frontend import converted, program_for
from lion_core._util.lists import listed
from lion_core._util.progress import progress

from ..differences import Difference
from ..trace import Loaded, Trace
from .blame import GAIN, Blame
from .forward import Passes
from .gaps import Arrays, Gaps, epsilon, mapped, only, percent, worst
from .gradients import Gradients
from .health import Health
from .optimizers import Optimizers, Pair, formula_differences
from .pairing import layer_scales, pair
from .report import SIDES, Curves, Finding, Report

#: Weights that are further apart than this when the common steps begin have diverged before.
_DRIFTED = 1e-2
#: A change between steps is the same on both sides if it widens their gap no more than this.
_WIDENING = 10


def compare(
    a: Trace, b: Trace, *, mapping: Mapping[str, Any] | None = None, tolerance: float | None = None
) -> Report:
    """Raises ValueError if the traces have nothing in common, or their tensors cannot be paired."""
    for trace in (a, b):
        if not trace.numbers:
            raise ValueError(f"{trace.folder} holds no step: none was taken within its window")
    steps = range(max(a.numbers.start, b.numbers.start), min(a.numbers.stop, b.numbers.stop))
    if not steps:
        spans = (f"{t.folder} holds {t.numbers[0]} to {t.numbers[-1]}" for t in (a, b))
        raise ValueError(f"the traces have no step in common: {', and '.join(spans)}")
    return _Comparison((a, b), steps, mapping or {}, tolerance).run()


def _counts(rule: Rule) -> bool:
    """Whether the formula reads the count, and every library keeps one for it."""
    kept = all(dialect.counts for dialect in rule.dialects.values())
    return kept and program_for(rule, "float32").reads("count")


class _Comparison:
    def __init__(
        self, traces: tuple[Trace, Trace], steps: range, mapping: Any, tolerance: float | None
    ) -> None:
        self.traces, self.steps, self.tolerance = traces, steps, tolerance
        self.pairing = pair(*traces, steps.start, mapping)
        self.gradients = Gradients(traces[0].start.weights, self.pairing, tolerance)
        self.optimizers = Optimizers(self.pairing)
        self.blame = Blame(traces, self.pairing, self.optimizers)
        pairs = {name: link.sources for name, link in self.pairing.links.items()}
        self.report = Report(steps, pairs, Curves(list(pairs), steps), notes=self.pairing.notes)
        self.previous = Gaps({}, {})  # Of the weights after the step before.
        self.health = Health(self.pairing)
        self.modules = self.pairing.modules()
        self.buffers: Finding | None = None  # They change no step, so all else comes first.
        self.unsketched: int | None = None  # The first step whose sketches do not fit together.
        self.idle: dict[str, Difference] = {}  # Settings that differ, so far without effect.
        self.unpaired: dict[str, None] = {}
        self.paired = [self.pairing.partners(side) for side in (0, 1)]

    def run(self) -> Report:
        report = self.report
        report.finding = self._initial_weights() or self.pairing.finding
        compared = False
        sides = [self._from_first_common_step(side) for side in (0, 1)]
        for step in progress(self.steps, "comparing steps"):
            a, b = map(next, sides)
            self.gradients.measure(a, b)
            gradients = self.gradients.relative
            report.finding = report.finding or self._judge((a, b))
            self.previous = Gaps(a.after, self.pairing.as_a(b.after))
            weights = self.previous.relative()
            compared = compared or bool(self.previous.overall.elements)
            report.curves.add(step, weights, gradients)
            differing = (name for gaps in (gradients, weights) for name in gaps if gaps[name])
            if not report.first_difference and (name := next(differing, None)) is not None:
                report.first_difference = step, name
        report.finding = report.finding or self.buffers
        if self.pairing.doubt and not report.finding:
            raise ValueError(self.pairing.doubt)
        if not (compared or report.finding):
            raise ValueError("the common steps hold no weight that both runs train")
        report.drift = self.previous.overall.relative()
        report.notes += self._notes()
        return report

    def _from_first_common_step(self, side: int) -> Iterator[Loaded]:
        loads = iter(self.traces[side])
        alone = range(self.traces[side].numbers.start, self.steps.start)
        for _ in progress(alone, f"replaying {SIDES[side]}'s earlier steps"):
            self.optimizers.catch_up(side, next(loads))
        return loads

    def _judge(self, pair: Pair) -> Finding | None:
        a, b = pair
        first = a.step.number == self.steps.start
        before = self.previous
        if first or a.step.before or b.step.before:
            before = Gaps(a.before, self.pairing.as_a(b.before))
        drift, tolerance = before.overall.relative(), self.gradients.tolerance(before.epsilon)
        finding = (
            self._at_first_step(pair, before, tolerance) if first else self._changed(pair, before)
        )
        if finding := finding or self._model(pair, before):
            return finding
        self.optimizers.follow(pair, self.gradients.prepared, self.gradients.clips)
        for loaded, paired, trace in zip(pair, self.paired, self.traces, strict=True):
            later = (n for n in loaded.after if n not in paired and n not in trace.start.weights)
            self.unpaired |= dict.fromkeys(later)
        for name in a.after:
            for found in self.optimizers.settings(pair, name):
                self.idle.setdefault(found.setting, found)
        finding = self.blame.judge(pair, self.gradients.gaps, drift, tolerance)
        return finding or self.health.judge(pair)

    def _model(self, pair: Pair, weights: Gaps) -> Finding | None:
        a, b = (loaded.step.forward() for loaded in pair)
        drifts = (weights.each[name].relative(x) for name, x in layer_scales(weights).items())
        step = pair[0].step.number
        passes = Passes((a, b), self.modules, step, max(drifts, default=0), self.tolerance)
        finding = self.gradients.judge(*pair, weights, passes)
        if a.points and b.points and not passes.compared:
            self.unsketched = self.unsketched or step
        self.buffers = self.buffers or passes.buffers()
        return finding

    def _initial_weights(self) -> Finding | None:
        a, b = (trace.start for trace in self.traces)
        if (a.updates, b.updates) != (0, 0):
            return None
        ours, theirs = a.weights, self.pairing.as_a(b.weights)
        gaps = {name: found.relative() for name, found in Gaps(ours, theirs).each.items()}
        wrong = {n: gap for n, gap in gaps.items() if gap > 2 * epsilon(ours[n], theirs[n])}
        if not wrong:
            return None
        name = next(iter(wrong))
        message = (
            f"Before the first step, the values of {name!r} differ by {percent(wrong[name])}. "
            f"Of {len(gaps)} tensors, those that differ are {listed(list(wrong))}."
        )
        return Finding("weights", 1, name, f"the initial values of {name!r}", message)

    def _at_first_step(self, pair: Pair, before: Gaps, tolerance: float) -> Finding | None:
        step, drift = self.steps.start, before.overall.relative()
        if drift > max(_DRIFTED, tolerance):
            message = (
                f"The weights are {percent(drift)} apart before step {step}, the first that both "
                "traces hold. Record earlier steps to see why."
            )
            return Finding("earlier", step, worst(before.relative()), "an earlier step", message)
        return self._state(pair, tolerance + GAIN * drift)

    def _state(self, pair: Pair, allowed: float) -> Finding | None:
        """Counts and slots, where the same formula keeps them."""
        a, b = (loaded.step for loaded in pair)
        alike = []
        for name, source in self.paired[0].items():
            ours, theirs = a.entries.get(name), b.entries.get(source)
            if not (ours and theirs and ours.rule and theirs.rule):
                continue
            if not formula_differences(ours.rule, theirs.rule):
                alike.append(name)
            if _counts(ours.rule) and ours.updates != theirs.updates:
                message = (
                    f"A counts {ours.updates} earlier updates of {name!r}, B {theirs.updates}."
                )
                return Finding("state", a.number, name, "the optimizer's count of steps", message)
        slots = [self._slots(side, loaded) for side, loaded in enumerate(pair)]
        for slot in (slot for slot in slots[0] if slot in slots[1] and slot != "carry"):
            held = only(slots[0][slot], alike), self.pairing.as_a(slots[1][slot])
            gaps = Gaps(*held, known_only=True).relative()
            # One kink before the window stays in the slots for a while.
            if gaps and max(gaps.values()) > max(allowed, 0.1):
                name = worst(gaps)
                message = f"Before this step, the slots {slot!r} differ by {percent(gaps[name])}."
                return Finding("state", a.number, name, f"the optimizer's slot {slot!r}", message)
        return None

    def _slots(self, side: int, loaded: Loaded) -> Mapping[str, Arrays]:
        """As stored or else as replayed, and spread to each weight's shape to take its layout."""
        run, step = self.optimizers.own[side], loaded.step
        held: dict[str, Any] = dict(step.slots)
        for name, replay in () if step.whole or run.miss else run.tensors.items():
            for slot, (value, _) in replay.slots.items():
                held.setdefault(slot, {})[name] = value

        def spread(slot: str, name: str, array: np.ndarray) -> np.ndarray:
            weight, rule = loaded.after[name], step.entries[name].rule
            shape = rule._slot_shape(slot, weight.shape, keepdims=True) if rule else weight.shape
            array = converted(array.reshape(-1), "float32") if array.dtype == np.int8 else array
            if not step.whole:
                array = array.view(weight.dtype) if weight.dtype.kind == "c" else array
                if shape == weight.shape and (places := run.tensors[name].places) is not None:
                    array, sampled = np.full(weight.size, np.nan, array.dtype), array
                    array[places] = sampled
            if rule and slot in rule._first_weights and step.whole:
                array = with_weights(array, loaded.before[name])
            return np.broadcast_to(array.reshape(shape), weight.shape)

        names = [name for name, entry in step.entries.items() if entry.rule]
        return {slot: mapped(only(x, names), partial(spread, slot)) for slot, x in held.items()}

    def _changed(self, pair: Pair, before: Gaps) -> Finding | None:
        """Weights that the loop wrote to between two steps, as a constraint does."""
        in_a = self.paired[1]
        changed: list[set[str | None]] = [
            set(pair[0].changed),
            {in_a.get(name) for name in pair[1].changed},
        ]
        if not any(changed):
            return None
        earlier = self.previous.relative()
        for name, gap in before.relative().items():
            sides = [side for side, names in zip(SIDES, changed, strict=True) if name in names]
            allowed = _WIDENING * (earlier.get(name, 0) + epsilon(pair[0].before[name]))
            if sides and gap > allowed:
                summary = f"the loop of {' and '.join(sides)} writes to {name!r} between steps"
                message = f"That left the two {percent(gap)} apart."
                side = sides[0] if len(sides) == 1 else None
                return Finding("weights", pair[0].step.number, name, summary, message, side)
        return None

    def _notes(self) -> list[str]:
        notes, optimizers = [], self.optimizers
        a, b = (trace.numbers for trace in self.traces)
        if a != b:
            notes.append(f"A holds steps {a[0]} to {a[-1]}, and B {b[0]} to {b[-1]}.")
        if self.unpaired:
            notes.append(f"Not compared, as they came later: {listed(list(self.unpaired))}.")
        if self.report.finding:
            return notes
        for side, replay in zip(SIDES, optimizers.own, strict=True):
            if replay.miss:
                notes.append(f"From step {replay.miss.step}, {side} does not follow its own rule.")
        for side, other, clip in zip(SIDES, SIDES[::-1], self.gradients.clips, strict=True):
            if clip:
                notes.append(
                    f"{side}'s loop applies {clip} before its optimizer, and "
                    f"{other}'s steps fit the same clip inside its optimizer."
                )
        if self.blame.direct_from:
            notes.append(
                f"From step {self.blame.direct_from} there was no rule to replay for both runs, so "
                "their updates were compared directly. That misses small faults."
            )
        if self.idle:
            settings = "; ".join(map(str, self.idle.values()))
            notes.append(f"These differ, with no effect beyond rounding in any step: {settings}.")
        if names := sorted(set().union(*optimizers.left_out)):
            notes.append(
                f"Too large to replay, so only their settings were compared: {listed(names)}."
            )
        if self.unsketched:
            notes.append(
                f"At step {self.unsketched} the runs split or order their batches differently, so "
                "their forward passes were not compared."
            )
        if step := self.gradients.blind_from:
            notes.append(
                f"From step {step} on the runs are so far apart that a fault in the gradients "
                "would not show."
            )
        return notes
