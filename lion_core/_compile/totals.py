"""Totals: sums, norms and maxima over the whole model, such as the norm of a global clip.

They are measured before anything is written, and are then inputs to the step's scalars. A total's
name ends in its kind, and all tensors whose program has that name add their terms to it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count
from typing import Any

from .._ir.graph import (
    REDUCTIONS,
    Function,
    Level,
    Node,
    call_on_scalars,
    input_node,
    node,
    ordered,
    rewritten,
)
from .._ir.ops import Ops
from .._ir.reductions import KINDS
from .._ir.storage import load
from .._ir.value import symbol
from .kernel import KernelSchedule, scalar_names
from .scheduler import Options, schedule

GRAD_NORM = "grad_norm"
VAST = 2**31


def kind_of(name: str) -> str:
    return name.rpartition("_")[2]


@dataclass(frozen=True, eq=False)
class Round:
    """The totals that are measured together, since none needs another.

    Attributes:
        terms: By a total's name, what each element adds to it. The graph has no shapes.
    """

    terms: dict[str, Node]

    @classmethod
    def empty(cls, names: Iterable[str], work: str) -> "Round":
        """For a rank that has no tensor, and must still join the others' exchanges."""
        return _round(tuple((name, input_node("grad", work, Level.ELEMENT)) for name in names))

    @property
    def work(self) -> str:
        return next(iter(self.terms.values())).dtype

    @cached_property
    def scalars(self) -> Function:
        """As `Program.scalars`. It may read the totals of earlier rounds."""
        return Function.cut({name: x for x, name in self._scalars.items()}, guarded=True)

    @cached_property
    def operands(self) -> list[str]:
        """The "grad", which gives a tensor's size, and all else that the terms read."""
        graph = ordered(self.terms.values())
        read = [x.attrs[0] for x in graph if x.op == "input" and x.level > Level.STEP]
        return list(dict.fromkeys(["grad", *read]))

    @cache  # noqa: B019 - Rounds are cached for good in any case.
    def schedule(
        self, speculate: bool, split: tuple[int, ...] = (), is_vast: bool = True
    ) -> KernelSchedule:
        """Its results are the totals. One exchange has all maxima, and a second all sums.

        A model that is known to have fewer than `VAST` elements gets the same from fewer sums.
        """
        inputs = {x: input_node(name, x.dtype, Level.STEP) for x, name in self._scalars.items()}
        graph = rewritten({k: _total(k, x, is_vast) for k, x in self.terms.items()}, given=inputs)
        return schedule((tuple(graph.items()),), Options(split=split, speculate=speculate))

    @cache  # noqa: B019
    def dense(self, op: str, guarded: bool, is_vast: bool) -> Function:
        """One whole tensor's parts of the maxima, or of the sums, which read the maxima."""
        names = _parts(_total(name, x, is_vast) for name, x in self.terms.items())
        parts = {name: node(op, x.dtype, x.args) for x, name in names.items() if x.op == op}
        return Function.cut(parts, self._scalars | names, guarded)

    @cache  # noqa: B019
    def term(self, name: str, guarded: bool) -> Function:
        return Function.cut({"term": self.terms[name]}, self._scalars, guarded)

    @cached_property
    def _scalars(self) -> dict[Node, str]:
        return scalar_names(self.terms.values())


def in_rounds(terms: Mapping[str, Node]) -> dict[int, Round]:
    """By their number, which is 0 for the clip's norm whether a rule has one or not."""
    numbers, rounds = dict[str, int](), defaultdict(list)
    for name, term in terms.items():
        earlier = (numbers.get(x.attrs[0], 0) for x in ordered([term]) if x.op == "input")
        numbers[name] = 0 if name == GRAD_NORM else 1 + max(earlier)
        rounds[numbers[name]].append((name, term))
    return {number: _round(tuple(rounds[number])) for number in sorted(rounds)}


def round_numbers(rounds: Iterable[Mapping[int, Round]]) -> list[int]:
    """Those of several programs, in their order. Only its place in a formula tells a total."""
    by_rule: dict[str, dict[str, int]] = {}
    for each in rounds:
        numbers = {name: number for number, x in each.items() for name in x.terms}
        own = {name: number for name, number in numbers.items() if name != GRAD_NORM}
        if GRAD_NORM in numbers:
            by_rule[GRAD_NORM] = {GRAD_NORM: 0}
        if own and (other := by_rule.setdefault(min(own).rsplit("_", 2)[0], own)) != own:
            fault = "is taken" if other.keys() != own.keys() else "depends on an earlier one"
            raise ValueError(
                f"a sum over the model {fault} for some tensors and not for others: make the "
                "formula, and the settings that choose it, the same for all. A term may be 0 * g"
            )
    return sorted({number for numbers in by_rule.values() for number in numbers.values()})


@cache
def finish(name: str, work: str, is_vast: bool) -> Function:
    """From the whole model's maxima and sums to the total."""
    total = _total(name, input_node("grad", work, Level.ELEMENT), is_vast)
    return Function.cut({name: total}, _parts([total]))


def joined(ops: Ops, narrow: Mapping[str, Any], wide: Mapping[str, Any]) -> dict[str, Any]:
    """From the totals of the float32 tensors and of the float64 tensors to those of all."""
    totals = {**narrow, **wide}
    for name in (name for name in narrow if name in wide):
        both = {"float32": narrow[name], "float64": wide[name]}
        totals[name] = call_on_scalars(ops, _join(kind_of(name)), both)["y"]
    return totals


@cache
def _round(terms: tuple[tuple[str, Node], ...]) -> Round:
    return Round(dict(terms))


@cache
def _total(name: str, term: Node, is_vast: bool) -> Node:
    """Each of its reductions has a name, under which all tensors share it."""
    stand_in, numbers = symbol("_term", term.dtype, Level.ELEMENT), count()

    def named(x: Node) -> Node:
        is_part = x.op in REDUCTIONS
        return node(x.op, x.dtype, x.args, (f"_{name}_{next(numbers)}",)) if is_part else x

    total = KINDS[kind_of(name)].reduce(stand_in, is_vast=is_vast).node
    return rewritten({name: total}, named, given={stand_in.node: term})[name]


def _parts(totals: Iterable[Node]) -> dict[Node, str]:
    return {x: x.attrs[0] for x in ordered(totals) if x.op in REDUCTIONS and x.attrs}


@cache
def _join(kind: str) -> Function:
    narrow, wide = (load(symbol(n, n, Level.STEP), "float64") for n in ("float32", "float64"))
    return Function.cut({"y": KINDS[kind].join(narrow, wide).node})
