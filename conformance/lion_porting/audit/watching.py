"""One tensor through the audited steps: what is kept of each, and the reference's shadow of it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lion_conformance._common.arrays import wide
from lion_conformance._common.rounding import Bounded
from lion_core import Muon, Rule
from lion_core._frontend import Form, program_for, reads_shapes
from lion_core._util.dtypes import HALF, real, working

from ..replay import Replay, needs_whole, sample
from ..totals import Number, Numbers, Terms, for_terms, measured, needs_model
from .measuring import Reading, ulp
from .orthogonal import Sketch

#: Gives a copy of a tensor's elements at flat places, or of all for None.
Source = Callable[[np.ndarray | None], np.ndarray]

#: In place of a rule. The second is for a run whose optimizer may hold a copy of the tensor.
UNGROUPED = "it is in none of the optimizer's groups"
MASTERED = f"{UNGROUPED}, which hold other tensors than the model's"

#: The size of a sample, and of the one that it is chosen from if few elements have a gradient.
ELEMENTS, MOST_CANDIDATES = 2048, 2**16
#: A rule that needs whole tensors is shadowed at every step up to the first size, at one step up to
#: the second, and not at all beyond. The reference takes about 40 bytes an element.
_EVERY_STEP, _LARGEST = 2**16, 2**22
_LEAST_SIDE = 4
#: What arithmetic in 16 bits may cost a slot or an update, as a share.
_HALF_ERROR = 2.0**-6


class Step(NamedTuple):
    """What an update starts from.

    Attributes:
        rule: The tensor's own, or a sentence that says why there is none.
        lr: With any schedule applied.
        updates: The tensor's earlier updates.
        slots: By our names, and empty in a fresh state. None if they cannot be read.
        is_coarse: Whether the optimizer keeps any slot in fewer than 32 bits. The shadow then takes
            over its slots at every step.
        totals: Those of the step, over the whole model.
        shared: The run's shared slots.
    """

    weight: Source
    grad: Source | None
    rule: Rule | str
    lr: float = 0.0
    updates: int = 0
    slots: Mapping[str, Source] | None = None
    is_coarse: bool = False
    totals: Mapping[str, Number] = {}
    shared: Mapping[str, Number] = {}


class Start(NamedTuple):
    """What the shared slots advance from. The `numbers` are those slots and the totals."""

    rule: Rule
    lr: float
    updates: int
    numbers: Numbers
    in_half: bool


class Taken(NamedTuple):
    """An update of the sample.

    Attributes:
        slots: The run's own, where the shadow takes them over.
        in_half: Whether the optimizer may have computed in 16 bits.
    """

    rule: Rule
    lr: float
    updates: int
    numbers: Numbers
    slots: dict[str, np.ndarray] | None
    in_half: bool
    before: np.ndarray
    grad: np.ndarray
    after: np.ndarray


@lru_cache(maxsize=256)
def is_elementwise(rule: Rule) -> bool:
    """Whether a sample serves for every tensor. Otherwise a `Source` may be asked for all."""
    return program_for(_plain(rule), "float32").is_elementwise and not reads_shapes(rule)


@lru_cache(maxsize=256)
def sums_over_model(rule: Rule | str) -> bool:
    """Whether it has a total that takes all tensors whole, with their slots."""
    return isinstance(rule, Rule) and needs_model(program_for(_plain(rule), "float32"))


def with_totals(steps: Mapping[str, tuple[Step, Form, str]], known: Numbers) -> dict[str, Step]:
    """From each tensor's step, with its form and dtype. Its sources must give whole tensors."""
    due = [x for x in steps.values() if x[0].grad and sums_over_model(x[0].rule)]
    try:
        if any(step.slots is None for step, _, _ in due):
            raise ValueError("the optimizer's state cannot be read")
        totals = measured([_terms(*x) for x in due], known)
    except (TypeError, ValueError) as error:
        cause = f"the sums over the model are not known: {error}"
        return {
            name: x._replace(rule=cause) if sums_over_model(x.rule) else x._replace(totals=known)
            for name, (x, _, _) in steps.items()
        }
    return {name: x._replace(totals=totals) for name, (x, _, _) in steps.items()}


def _terms(step: Step, form: Form, dtype: str) -> Terms:
    (weight, grad, rule, lr, updates), slots = step[:5], step.slots or {}
    assert isinstance(rule, Rule)
    rule = _plain(rule).replace(kahan="carry" in slots)
    program = for_terms(program_for(rule, dtype, working(dtype) if dtype in HALF else dtype, form))

    def operands(names: Sequence[str]) -> dict[str, np.ndarray]:
        assert grad
        (replay := Replay(form, None)).load({x: slots[x](None) for x in names if x in slots})
        read = replace(program, slots={k: x for k, x in program.slots.items() if k in names})
        wide_grad = grad(None).astype(working(dtype) if dtype in HALF else dtype, copy=False)
        return replay.operands(read, rule, weight(None), wide_grad)

    return Terms(rule, program, lr, updates, step.shared, operands, dtype in HALF)


@lru_cache(maxsize=256)
def _plain(rule: Rule) -> Rule:
    """The formula alone. How a run stores its values is measured, and not replayed."""
    return rule.replace(slot_dtype=None, kahan=False, schedule=None)


@lru_cache(maxsize=256)
def _undecayed(rule: Rule) -> Rule:
    return rule.replace(weight_decay=0.0)


def _side(form: Form) -> int:
    """The shorter one of the tensor as a matrix."""
    outputs = form.shape[form.output_axis]
    return min(outputs, math.prod(form.shape) // outputs)


@lru_cache(maxsize=32)
def _usual_places(size: int) -> np.ndarray:
    return sample(size, ELEMENTS)


class Watched:
    """Call `begin` before each update, and `end` after it unless it was skipped.

    Attributes:
        dtype: That of the weights' reals, or float32 where a carry gives them its precision.
        taken: The updates that can be replayed.
        starts: Of each step, if the rule has shared slots and the step can be replayed.
        gaps: From the end of each update to the start of the next: both weights, and both lrs.
        mistakes: What was observed, with its cause, at the steps that were not Muon's.
        follows_gradient: Whether an update was the gradient itself, as under `optax.masked`.
        obstacles: Why steps could not be replayed.
        rounds_to_nearest: Whether the optimizer is known to. None if it may keep lost bits in a
            state that cannot be read.
    """

    def __init__(self, form: Form, dtype: str, turn: int = 0) -> None:
        self.form, self.dtype, self._turn = form, real(dtype), turn
        self._stored, self._size = dtype, math.prod(form.shape)
        self.is_large = self._size > _EVERY_STEP
        self.taken: list[Taken] = []
        self.starts: list[Start | None] = []
        self.gaps: list[tuple[np.ndarray, np.ndarray, float, float]] = []
        self.mistakes: list[tuple[str, str]] = []
        self.obstacles: dict[str, None] = {}
        self.rounds_to_nearest: bool | None = False
        self.rule: Rule | str = "no step was seen"
        self.has_moved, self.is_finite, self.steps = False, True, 0
        self.follows_gradient = False
        self.places = np.arange(0)
        self.first = self.last = self._before = np.zeros(0)
        self._lr = self._last_lr = 0.0
        self._pending: Taken | None = None
        self._start: Start | None = None
        self._shadows = Replay(form, None), Replay(form, None)
        self._predicted: tuple[np.ndarray, np.ndarray, Sketch | None] | None = None
        self._whole: list[tuple[Rule, Reading]] = []

    def begin(self, step: Step) -> None:
        if not self.steps:
            self.places = self._chosen(step.grad)
        self.rule, self._lr = step.rule, step.lr
        self._before, self._pending, self._predicted = step.weight(self.places), None, None
        self._start = None
        if obstacle := self._obstacle(step):
            self.obstacles[obstacle] = None
            return
        assert isinstance(step.rule, Rule)
        assert step.grad
        rule, slots = _plain(step.rule), step.slots or {}
        numbers, is_whole = {**step.totals, **step.shared}, self._is_whole(rule)
        if rule._shared:
            self._start = Start(rule, step.lr, step.updates, numbers, self._stored in HALF)
        if is_whole and self.is_large and (self.taken or self.steps < self._turn or not step.lr):
            return
        own = step.slots is not None and (step.is_coarse or not self.taken)
        held = {k: x(self.places) for k, x in slots.items() if own and k != "carry"}
        self._pending = Taken(
            rule,
            step.lr,
            self.taken[-1].updates + 1 if self.taken else step.updates,
            numbers,
            {name: self._widened(x) for name, x in held.items()} if own else None,
            any(x.dtype.itemsize == 2 for x in (self._before, *held.values())),
            self._exact(self._before, slots.get("carry")),
            self._widened(step.grad(self.places)),
            self._before,
        )
        if is_whole:
            self._predict(step, self._pending)

    def regrade(self, grad: Source) -> None:
        """Take the gradient as the update left it, if a hook inside the update has clipped it."""
        if self._pending is None or self._predicted:
            return
        if (found := self._widened(grad(self.places))).tobytes() == self._pending.grad.tobytes():
            return
        old, new = wide(self._pending.grad), wide(found)
        with np.errstate(all="ignore"):
            factor, limit = new @ old / (old @ old), abs(new).max()
            is_scaled = np.allclose(new, factor * old, 2 * _HALF_ERROR, 0)
        if 0 < factor < 1 and (is_scaled or np.array_equal(new, old.clip(-limit, limit))):
            self._pending = self._pending._replace(grad=found)

    def end(self, weight: Source, carry: Source | None = None) -> None:
        after = weight(self.places)
        self.starts.append(self._start)
        if self.steps:
            self.gaps.append((wide(self.last), wide(self._before), self._last_lr, self._lr))
        else:
            self.first = self._before
        self.last, self._last_lr, self.steps = after, self._lr, self.steps + 1
        self.has_moved |= after.tobytes() != self.first.tobytes()
        self.is_finite &= bool(np.isfinite(after).all())
        if self._pending is None:
            return
        self.dtype = "float32" if carry else self.dtype
        self.taken.append(taken := self._pending._replace(after=self._exact(after, carry)))
        self.is_finite &= bool(np.isfinite(taken.grad).all())
        if self._predicted:
            bare, full, sketch = self._predicted
            share = _HALF_ERROR if taken.in_half or sketch else 1e-4
            error = share * (abs(full) + np.sqrt(np.mean(full**2)))
            self._whole.append((taken.rule, self._reading(taken, bare, full, error)))
            with np.errstate(all="ignore"):
                if sketch and (mistake := sketch.mistake(weight(None))):
                    self.mistakes.append(mistake)
        self._pending = self._predicted = None

    @property
    def is_sampled(self) -> bool:
        """Whether `readings` can try other rules."""
        return not self._whole

    def readings(self, changed: Callable[[Rule], Rule] = lambda rule: rule) -> list[Reading]:
        """Each step against its rule, or against one that is made from it."""
        found = self._whole or list(self._replayed(changed))
        if not any(rule.weight_decay for rule, _ in found):
            return [x for _, x in found]
        # Where a schedule has turned the decay off, no factor on it shows.
        return [x if rule.weight_decay else x._replace(decay=0 * x.decay) for rule, x in found]

    @property
    def weight_decay(self) -> float:
        """The last one declared that is not 0, if any."""
        return next((x.rule.weight_decay for x in self.taken[::-1] if x.rule.weight_decay), 0.0)

    def _replayed(self, changed: Callable[[Rule], Rule]) -> Iterator[tuple[Rule, Reading]]:
        shadows = [Replay(self.form, self.places) for _ in range(2)]
        for taken in self.taken:
            rule, predictions = changed(taken.rule), []
            for own, shadow in zip(dict.fromkeys((_undecayed(rule), rule)), shadows, strict=False):
                if taken.slots is not None:
                    shadow.load(taken.slots)
                if taken.in_half:
                    shadow.slots = {
                        k: Bounded(x.value, _HALF_ERROR * x.size) for k, x in shadow.slots.items()
                    }
                given = {"lr": taken.lr, "updates": taken.updates, "numbers": taken.numbers}
                predictions.append(shadow.step(own, taken.before, taken.grad, **given))  # type: ignore[arg-type]
            bare, full = predictions[0], predictions[-1]
            if len(predictions) == 1:  # A schedule may turn the decay on.
                shadows[1] = shadows[0].fork()
            error = full.after.errors + 2 * _HALF_ERROR * abs(full.update) * taken.in_half
            yield rule, self._reading(taken._replace(rule=rule), bare.update, full.update, error)

    def _obstacle(self, step: Step) -> str | None:
        if isinstance(step.rule, str):
            return step.rule
        if step.grad is None:
            return "it had no gradient"
        try:
            whole = self._is_whole(step.rule)
        except (TypeError, ValueError) as error:
            return f"{step.rule._name} cannot step it ({error})"
        if whole and self._size > _LARGEST:
            return f"{step.rule._name} needs all of it, and it has more than {_LARGEST:,} elements"
        if isinstance(step.rule, Muon) and _side(self.form) < _LEAST_SIDE:
            return "it is too thin a matrix to tell Muon's steps from their noise"
        is_shadowed = self.taken and not (
            step.is_coarse or (whole and self.is_large) or step.rule._shared
        )
        if step.slots is None and not is_shadowed:
            self.taken = self.taken[:1]
            return "the optimizer's state for it cannot be read"
        return None

    def _chosen(self, grad: Source | None) -> np.ndarray:
        """Up to half of the sample is where there is a gradient, however rare that is."""
        places = _usual_places(self._size)
        if self._size > ELEMENTS and grad and np.count_nonzero(grad(places)) < ELEMENTS // 2:
            candidates = sample(self._size, MOST_CANDIDATES)
            active = candidates[grad(candidates) != 0]
            return np.union1d(places[::2], active[sample(len(active), ELEMENTS // 2)])
        return places

    def _is_whole(self, rule: Rule) -> bool:
        return needs_whole(_plain(rule), working(self._stored), self.form)

    def _predict(self, step: Step, taken: Taken) -> None:
        """Now, since whole tensors are too large to keep."""
        assert step.grad
        before, grad = self._widened(step.weight(None)), self._widened(step.grad(None))
        bare, full = self._shadows
        if taken.slots is not None:
            held = (step.slots or {}).items()
            bare.load({k: self._widened(x(None)) for k, x in held if k != "carry"})
            full.slots = bare.slots

        def update(shadow: Replay, rule: Rule) -> np.ndarray:
            return shadow.unbounded_step(
                rule, before, grad, lr=taken.lr, updates=taken.updates, numbers=taken.numbers
            )

        def picked(x: np.ndarray) -> np.ndarray:
            return wide(x.view(before.dtype)[self.places])

        rule, sketch = taken.rule, None
        if isinstance(rule, Muon):  # Its decay is a plain term, which spares a second iteration.
            shrink = taken.lr * rule.weight_decay * (rule.decay != "l2")
            rule = (_undecayed(rule) if shrink else rule).replace(precision="float32")
            assert isinstance(rule, Muon)
            direction = update(full.fork(), rule.replace(ns_steps=0))
            steps = update(full, rule)
            without = picked(steps)
            decaying = before
            if rule.decay == "cautious":
                decaying = np.where(steps.reshape(before.shape) * before > 0, 0, before)
            decayed = without - shrink * picked(decaying.reshape(-1))
            if (size := np.linalg.norm(without)) > 0:
                noise = float(np.linalg.norm(ulp(wide(taken.before), self._stored)) / size)
                sketch = Sketch(rule, self.form, before, grad, steps, direction, decaying, noise)
        else:
            without = picked(update(bare, _undecayed(rule)))
            decayed = picked(update(full, rule)) if rule.weight_decay else without
        self._predicted = without, decayed, sketch
        if self.is_large:
            bare.slots = full.slots = {}

    def _reading(
        self, taken: Taken, bare: np.ndarray, full: np.ndarray, error: np.ndarray
    ) -> Reading:
        before, after = wide(taken.before), wide(taken.after)
        with np.errstate(all="ignore"):
            decay = full - bare if taken.rule.weight_decay else -taken.lr * before
            rounding = ulp(np.maximum(abs(before), abs(after)), self.dtype)
            return Reading(before, after - before, bare, decay, error + rounding)

    def _widened(self, x: np.ndarray) -> np.ndarray:
        kind = self._stored if self._stored not in HALF and x.dtype.kind == "c" else None
        return x.astype(kind or working(self._stored), copy=False)

    def _exact(self, weight: np.ndarray, carry: Source | None) -> np.ndarray:
        """A carry counts 65536ths of its weight's ulp."""
        weight = self._widened(weight)
        if carry is None:
            return weight
        return weight + np.float32(carry(self.places) * ulp(weight, self._stored) / 2**16)
