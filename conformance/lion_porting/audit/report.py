"""The object that `audit` returns, and its table."""

import re
from collections.abc import Callable, Iterable
from statistics import median
from typing import NamedTuple

from lion_core import Rule
from lion_core._frontend import Form, check_rule
from lion_core._util.checks import whole_number
from lion_core._util.lists import one_line

from .judging import judge
from .verdict import Verdict
from .watching import Watched

_HEADINGS = ("tensors", "declared lr/decay", "observed", "lr", "decay", "lost", "verdict")
_NAMED = 4


class Finding(NamedTuple):
    """A tensor's name, and a sentence about it."""

    tensor: str
    cause: str


class Audit:
    """What the watched steps show so far. Printing it gives a row for each kind of tensor.

    Each fault and each thing that is unjudged has a `tensor` and a `cause`. An lr or a decay is
    fitted by least squares, and passes only if it is surely within 5%. 16-bit steps count as lost
    if a quarter or more of them, or the decay, are rounded to nothing.

    A shared slot, such as Prodigy's `d`, is held to what the whole model's sums give. To take
    those, each watched step reads all weights, gradients and the slots that they need on the host.

    These stay unjudged:

    - A step or a decay that is too small to show in the weights, such as an `lr * weight_decay`
      under about 1e-6 in float32, and most decays in 16 bits or under Muon.
    - Under a rule that needs whole tensors, such as Muon or Lamb: ZeRO's flat pieces, and tensors
      of over 4 million elements. One of over 65,536 is judged at a single step.
    - Under Muon, a matrix with a side below 4.
    - Under a rule that sums over the model: flat pieces, unless ranks disagree on a shared slot.
    - A resumed optimizer whose state cannot be read.
    """

    def __init__(self, expect: Rule | None, steps: int) -> None:
        self._expect = None if expect is None else check_rule(expect)
        if whole_number("steps", steps) < 2:
            raise ValueError(f"steps must be at least 2, to see what lies between, got {steps}")
        self._steps, self._seen, self._closed = int(steps), 0, False
        self._large = 0
        self._tensors: dict[str, Watched] = {}
        self._judged: dict[str, Verdict] | None = None
        self._undo: list[Callable[[], object]] = []

    @property
    def faults(self) -> list[Finding]:
        """What is wrong. It is empty for a healthy run, and for one that could not be judged."""
        return [Finding(name, x) for name, its in self._verdicts().items() for x in its.faults]

    @property
    def unjudged(self) -> list[Finding]:
        """What could not be told, and why."""
        if not (verdicts := self._verdicts()):
            return [Finding("", "no step of the optimizer was seen")]
        return [Finding(name, x) for name, its in verdicts.items() for x in its.unjudged]

    @property
    def passed(self) -> bool:
        """Whether all steps were seen, everything was judged, and nothing is wrong."""
        return self._seen >= self._steps and not self.faults and not self.unjudged

    def close(self) -> None:
        """Stop watching early. After its steps an audit does this by itself."""
        self._closed = True
        while self._undo:
            self._undo.pop()()

    def __str__(self) -> str:
        verdicts = self._verdicts()
        faulty, open_ = ({x.tensor for x in each} for each in (self.faults, self.unjudged))
        counts = f"{len(faulty)} with faults, {len(open_ - faulty - {''})} not fully judged"
        outcome = "passed" if self.passed else "FAILED" if faulty else "not a pass"
        seen = f"{self._seen} of {self._steps} steps, {len(verdicts)} tensors"
        lines = [f"audit: {outcome} ({seen}, {counts})", *_table(verdicts)]
        for label, findings in (("fault", self.faults), ("not judged", self.unjudged)):
            names: dict[str, list[str]] = {}
            for name, cause in findings:
                names.setdefault(cause, []).append(name)
            for cause, its in names.items():
                lines.append(": ".join(filter(None, [label, _names(its), one_line(cause)])))
        return "\n".join(lines)

    def __repr__(self) -> str:
        return str(self)

    def _watched(self, name: str, form: Form, dtype: str) -> Watched:
        """Large tensors take turns, which spreads the cost of their whole steps."""
        if name not in self._tensors:
            self._tensors[name] = Watched(form, dtype, self._large % self._steps)
            self._large += self._tensors[name].is_large
        return self._tensors[name]

    def _on_close(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def _count_step(self) -> None:
        self._seen, self._judged = self._seen + 1, None
        if self._seen >= self._steps:
            self.close()

    def _verdicts(self) -> dict[str, Verdict]:
        if self._judged is None:
            self._judged = self._judge()
        return self._judged

    def _judge(self) -> dict[str, Verdict]:
        return judge({name: x for name, x in self._tensors.items() if x.steps})


def _table(verdicts: dict[str, Verdict]) -> list[str]:
    kinds: dict[tuple[str, ...], list[str]] = {}
    for name, x in verdicts.items():
        outcome = "FAULT" if x.faults else "not judged" if x.unjudged else "ok"
        ratio = f"{x.lr:.1e}" if x.faults and x.lr else ""
        kinds.setdefault((x.declared, x.observed, outcome, ratio), []).append(name)
    rows = [_HEADINGS] * bool(kinds)
    for (declared, observed, outcome, _), names in kinds.items():
        own = [verdicts[name] for name in names]
        lr, decay = _typical((x.lr for x in own), ".3g"), _typical((x.decay for x in own), ".3g")
        lost = _typical((x.lost for x in own), ".0%")
        rows.append((_names(names, 1), declared, observed, lr, decay, lost, outcome))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _typical(values: Iterable[float | None], spec: str) -> str:
    known = [x for x in values if x is not None]
    return format(median(known), spec) if known else "-"


def _names(names: list[str], most: int = _NAMED) -> str:
    """Of many, those that differ only in their numbers, as layers do, are one with a star."""
    if len(names) <= most:
        return ", ".join(one_line(name, 80) for name in names)
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"(?<=[./_])\d+(?=[./])", "*", name, count=1), []).append(name)
    kept = list(alike.items())[:most]
    shown = (its[0] if len(its) == 1 else f"{star} ({len(its)})" for star, its in kept)
    rest = len(names) - sum(len(its) for _, its in kept)
    return ", ".join(one_line(x, 80) for x in shown) + f" and {rest} more" * bool(rest)
