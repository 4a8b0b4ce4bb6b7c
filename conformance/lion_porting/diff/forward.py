"""Where two forward passes part, by their sketches.

Rounding errors grow gradually from module to module. So the gaps so far measure the noise, and a
fault is a jump beyond it.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ..trace.sketches import Forward, Point
from .gaps import FLOAT32, gap, percent
from .report import SIDES, Finding

#: The gap that one module's rounding may leave: in float32, whose long sums lose most, and in
#: spacings of a narrower type, whose sums are taken in float32.
_LEAST, _SPACINGS = 1e-5, 2
#: A module may magnify the gap of its inputs, or that of the weights, this many times.
GAIN = 10
#: A real difference reaches some gradient with this share of its size. The second share is enough
#: in the next module's input, or in gradients that disagree. One in layout alone reaches neither.
_IN_GRADIENTS, _DOWNSTREAM = 1 / 3, 1 / 30
#: Norms over short sums; the jump that counts in one, if a factor explains this share of it.
_ROW_NORM, _RESCALED, _EXPLAINED = re.compile("LayerNorm|RMSNorm"), 4, 0.8
_LEAST_LOSS_SCALE = 2**8
_TENSORS = "data", "input", "output", "activated"


class Pair(NamedTuple):
    """A point of each run, with its place there."""

    a: Point
    b: Point
    places: tuple[int, int]
    gap: float


class Passes:
    """The forward passes of one step.

    Attributes:
        compared: Whether both runs have sketches of what can be the same batch.
        noise: The largest gap that counts as rounding, once `fault` has been asked.
    """

    def __init__(
        self,
        runs: tuple[Forward, Forward],
        modules: Mapping[str, str],
        step: int,
        drift: float,
        tolerance: float | None,
    ) -> None:
        """`modules` has B's names by A's, and `drift` is the gap between the weights."""
        self._runs, self._step, self._drift = runs, step, drift
        self._modules, self._least = modules, _LEAST if tolerance is None else tolerance
        self._is_given = tolerance is not None
        self._pairs = list(self._paired())
        self._same_split = len({(run.passes, run.ranks) for run in runs}) == 1
        has_data = all(run.passes for run in runs)
        roles = {pair.a.role for pair in self._pairs}
        self.compared = bool(roles - {"data"}) and ("data" in roles or not has_data)
        if (
            "data" in roles and (first := self._pairs[0]).gap <= _LEAST
        ):  # Devices finish in any order.
            self.compared &= all(x.role == "data" for x in runs[1].points[: first.places[1]])
        self.epsilon = max((p.epsilon for run in runs for p in run.points), default=0.0)
        self.noise = 0.0

    def fault(self, gradients_agree: bool, gradient_gap: float) -> Finding | None:
        """The first difference that has an effect. The gap is that of the furthest gradients."""
        epsilon, agreed = FLOAT32, list[Pair]()
        for at, pair in enumerate(self._pairs if self.compared else ()):
            epsilon = max(epsilon, pair.a.epsilon, pair.b.epsilon)
            allowed = self._allowed(epsilon, pair.a.role != "data")
            if pair.gap <= allowed and not self._is_rescaled(pair, epsilon):
                self.noise = max(self.noise, pair.gap)
                agreed.append(pair)
            elif pair.gap <= allowed or not self._is_harmless(at, allowed):
                share = _IN_GRADIENTS if gradients_agree else _DOWNSTREAM
                is_felt = gradient_gap > share * pair.gap
                if pair.a.role == "data" and not (is_felt and self._same_split):
                    self.compared = False  # One batch, in another order or in other parts.
                    return None
                if is_felt:
                    return self._finding(pair, agreed)
        return None

    def losses(self) -> tuple[float, float] | None:
        """Each run's, summed over its micro-batches, if they can be compared."""
        a, b = (run.numbers("loss") for run in self._runs)
        if not (self.compared and self._same_split and a and b):
            return None
        return sum(a), sum(b)

    def losses_agree(self) -> bool | None:
        """A loss scaler's power of two does not count."""
        if (found := self.losses()) is None:
            return None
        ratio = found[1] / found[0] if found[0] else 0.0
        scale = 2.0 ** round(math.log2(ratio)) if 0 < ratio < 1e30 else 1.0
        scale = scale if max(scale, 1 / scale) >= _LEAST_LOSS_SCALE else 1.0
        epsilon = max(p.epsilon for run in self._runs for p in run.points if p.role == "loss")
        apart = gap(np.array(found[0] * scale), np.array(found[1])).relative()
        return apart <= max(self._least, _SPACINGS * epsilon) + self.noise

    def buffers(self) -> Finding | None:
        """Running statistics, once all else agrees. The largest of a module's gives the scale."""
        a, b = (_buffers(run) for run in self._runs)
        for module, (ours, moved, elements) in a.items() if self.compared else ():
            theirs, moved_too, _ = b.get(self._modules.get(module, module), ([], False, 0))
            sizes = [sorted(point.size for point in own) for own in (ours, theirs)]
            if sizes[0] != sizes[1] or not (moved or moved_too):
                continue
            nearest = [min(gap(x.values[0], y.values[0]) for y in theirs) for x in ours]
            found = max(x.relative(max(y.size for y in nearest)) for x in nearest)
            unbiased = 2 * sizes[0][-1] / elements  # torch's variance is, and the others' is not.
            if found > self._allowed(self.epsilon) + unbiased:
                message = (
                    f"Its inputs agree, but after the call its buffers differ by {percent(found)}. "
                    "The weights train alike, and the models differ once they are evaluated."
                )
                summary = f"the buffers of {module!r}"
                return Finding("buffers", self._step, None, summary, message, layer=module)
        return None

    def _allowed(self, epsilon: float, is_computed: bool = True) -> float:
        return max(self._least, _SPACINGS * epsilon) + is_computed * GAIN * (
            self.noise + self._drift
        )

    def _is_rescaled(self, pair: Pair, epsilon: float) -> bool:
        """Another eps in a norm leaves a faint gap, but one factor explains it, unlike rounding."""
        if self._is_given or pair.a.role != "output" or not _ROW_NORM.search(pair.a.kind):
            return False
        found = gap(pair.a.values[0], pair.b.values[0])
        is_jump = pair.gap > _RESCALED * max(epsilon, self.noise)  # Drift has no common factor.
        return is_jump and abs(found.factor - 1) > _EXPLAINED * found.relative()

    def _paired(self) -> Iterator[Pair]:
        """In A's order. Data go by their sizes and values, and all else by module and call."""
        ours, theirs = (dict(_keys(run)) for run in self._runs)
        a, b = (run.points for run in self._runs)
        data = [at for at, point in enumerate(b) if point.role == "data"]
        named_alike = all(own == other for own, other in self._modules.items())
        for (module, role, call), at in ours.items():
            partner = theirs.get((self._modules.get(module, module), role, call))
            others = data if role == "data" else [partner] * (partner is not None)
            pairs = [
                Pair(a[at], b[x], (at, x), _gap(a[at], b[x]))
                for x in others
                if x is not None and a[at].size == b[x].size
            ]
            kinds = {point.kind for pair in pairs for point in pair[:2]} - {""}
            if pairs and (named_alike or len(kinds) < 2 or module in self._modules or not module):
                yield min(pairs, key=lambda pair: pair.gap)

    def _is_harmless(self, at: int, allowed: float) -> bool:
        """Whether the two points may only be different views of the same computation."""
        pair = self._pairs[at]
        if pair.a.role == "output" and not pair.a.module:  # The loss may take the softmax.
            return _is_normalised(pair.a) != _is_normalised(pair.b)
        if pair.a.kind == pair.b.kind != "":
            return False
        for point, run in zip(pair[:2], self._runs[::-1], strict=True):
            # It is what the other run has elsewhere, as when a module includes its activation.
            others = (x for x in run.points if x.role in ("output", "activated"))
            if point.role == "output" and any(_gap(point, x) <= allowed for x in others):
                earlier = (x.a for x in self._pairs[:at])
                if not any(_gap(point, x) <= allowed for x in earlier):
                    return True
        seen = {x.a.values.tobytes() for x in self._pairs[: at + 1]}
        later = (x for x in self._pairs[at + 1 :] if x.a.role == "input")
        fresh = next((x for x in later if x.a.values.tobytes() not in seen), None)
        return fresh is not None and fresh.gap <= min(allowed, _DOWNSTREAM * pair.gap)

    def _finding(self, pair: Pair, agreed: list[Pair]) -> Finding:
        module, role = pair.a.module, pair.a.role
        apart = f"by {percent(pair.gap)}"
        if role == "data":
            message = f"What the model is given differs {apart}."
            return Finding("gradients", self._step, None, "the data", message, part="data")
        last = agreed[-1] if agreed else None
        place, layer = _place(pair.a, last.a if last else None)
        what = f"{'input' if role == 'input' else 'output'} of {_shown(module)}"
        message = f"The {what} differs {apart}."
        if last:
            before = f"differs by {percent(self.noise)} at most" if self.noise else "is equal"
            message += f" All before it {before}."
        starts = [at + 1 for at in last.places] if last else [0, 0]
        spans = zip(SIDES, self._runs, starts, pair.places, strict=True)
        random = [s for s, run, at, end in spans if any(x.random for x in run.points[at : end + 1])]
        if random and not any(x.a.random and x.b.random and x.a.module for x in agreed):
            message += " Turn off dropout and other noise in both runs, and record them again."
            summary = f"the forward pass is random in {' and '.join(random)}, {place}"
            return Finding(
                "gradients", self._step, None, summary, message, None, (), layer, "random"
            )
        summary = f"the model, {place}"
        return Finding("gradients", self._step, None, summary, message, None, (), layer, "model")


def _keys(run: Forward) -> Iterator[tuple[tuple[str, str, int], int]]:
    calls = Counter[tuple[str, str]]()
    for at, point in enumerate(run.points):
        if point.role in _TENSORS and (point.module, point.role) != ("", "input"):
            calls[point.module, point.role] += 1
            yield (point.module, point.role, calls[point.module, point.role]), at


def _gap(a: Point, b: Point) -> float:
    """In the nearest of their orders of axes."""
    if a.size != b.size:
        return math.inf
    orders = (0, 0), (0, 1), (1, 0), (0, 2), (2, 0)
    return min(gap(a.values[ours], b.values[theirs]).relative() for ours, theirs in orders)


def _is_normalised(point: Point) -> bool:
    """Whether it may hold probabilities, or their logarithms."""
    return bool((point.values <= 0).all() or (abs(point.values - 0.5) <= 0.5).all())


def _buffers(run: Forward) -> dict[str, tuple[list[Point], bool, int]]:
    """By module: its buffers after its calls, whether they moved, and the size of its input."""
    found: dict[str, dict[str, list[Point]]] = {}
    for point in run.points:
        found.setdefault(point.module, {}).setdefault(point.role, []).append(point)
    return {
        module: (own["buffer"], values[0] != values[1], max(own["input"][0].size, 1))
        for module, own in found.items()
        if own.keys() >= {"buffer", "old buffer", "input"}
        for values in [[[x.values.tobytes() for x in own[n]] for n in ("buffer", "old buffer")]]
    }


def _place(point: Point, last: Point | None) -> tuple[str, str | None]:
    """In words, and the innermost module that holds all between the two points."""
    module = point.module
    if point.role != "input" and (last is None or not _is_within(last.module, module)):
        if last is None or last.module == module or not last.module:
            return f"in {_shown(module)}", module or None
        return f"in {_shown(module)} or before it, after {last.module!r}", module
    if point.role != "input":
        assert last is not None
        inside = [f"in {module!r}"] * bool(module) + [f"after {last.module!r}"] * bool(last.module)
        return ", ".join(inside) or "before its output", module or None
    if last is None or _is_within(module, last.module):
        outer = last.module if last else ""
        return f"in {outer!r}, " * bool(outer) + f"before {module!r}", outer or module
    paths = [re.findall(r"[./]?[^./]+", name) for name in (last.module, module)]
    outer = "".join(a for a, _ in takewhile(lambda x: x[0] == x[1], zip(*paths, strict=False)))
    between = f"between {last.module!r} and {module!r}"
    return f"in {outer!r}, " * bool(outer) + between, outer or module


def _is_within(inner: str, outer: str) -> bool:
    return inner != outer and (not outer or inner.startswith((f"{outer}.", f"{outer}/")))


def _shown(module: str) -> str:
    return repr(module) if module else "the model"
