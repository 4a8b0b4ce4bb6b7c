"""Wrappers that put flat tensors, or a rank's pieces of them, in place of the parameters.

An elementwise rule steps those as it would the parameters. Any other is refused.
"""

import math
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from lion_core import Rule
from lion_core._frontend import program_for, reads_shapes
from lion_engines.torch import capture
from lion_engines.torch.private import is_flat_parameter, is_flattened, steps_in_backward

from . import shared
from .groups import Group, has_shape

#: A tensor's id and shape. A reference would hold its memory, and a weak one stop `swap_tensors`.
_Mark = tuple[int, tuple[int, ...]]


class Pieces:
    """Compares an optimizer's tensors with those that it was given.

    A wrapper may call `step` once for each piece. Such calls are the turns of one step.

    Attributes:
        found: Whether the groups held pieces at the last look.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self.found = False
        self._known: set[_Mark] = set()
        self._expected: dict[_Mark, bool] = {}  # Whether each was trained.
        self._stepped: dict[int, weakref.ref[Tensor]] = {}
        self._counted: dict[int, dict[str, Any]] = {}  # What was in each group before the step.
        self._turns = 0
        self.accept(_tensors(groups))

    def accept(self, params: Iterable[Tensor]) -> None:
        marks = {_mark(x): x.requires_grad for x in params if has_shape(x)}
        self._known.update(marks)
        self._expected |= marks

    def look(self, groups: Sequence[Group]) -> None:
        """Whole tensors in place of others, such as master copies, are accepted."""
        now = {_mark(x): x for x in _tensors(groups) if has_shape(x)}
        new = [x for mark, x in now.items() if mark not in self._known]
        lost = [(mark[1], trained) for mark, trained in self._expected.items() if mark not in now]
        self.found = bool(new and lost) and _are_pieces(new, lost)
        if now and not self.found:
            self._expected = {}
            self.accept(now.values())

    def turn(self, groups: Sequence[Group]) -> int:
        """How many calls of this step came before. The next step begins when a piece returns."""
        if not self.found or any(id(x) in self._stepped for x in _tensors(groups)):
            return 0
        return self._turns if all(ref() is not None for ref in self._stepped.values()) else 0

    def rewound(self, groups: Sequence[Group]) -> Sequence[Group]:
        """For a later turn, the groups with "updates" and shared slots as in the step's first."""
        capture.refuse_capture("if it takes one call for all tensors")
        return [
            {**x, **self._counted[id(x)], "updates": max(x["updates"] - 1, 0)}
            if id(x) in self._counted and "updates" in x
            else x
            for x in groups
        ]

    def end_turn(self, groups: Sequence[Group], rules: Iterable[Rule]) -> Sequence[Group]:
        """The groups whose "updates" and shared slots are yet to advance in this step."""
        if not self.turn(groups):
            self.restart()
        due = [group for group in groups if id(group) not in self._counted]
        for group, rule in zip(groups, rules, strict=True):
            self._counted.setdefault(id(group), shared.values_of(group, rule))
        self._stepped |= {id(x): weakref.ref(x) for x in _tensors(groups)}
        self._turns += 1
        return due

    def restart(self) -> None:
        self._stepped, self._counted, self._turns = {}, {}, 0


def check_elementwise(rule: Rule) -> None:
    """Refuse a rule that `Pieces.found` would make wrong."""
    if need := _need(rule, has_names=False):
        raise ValueError(
            "a wrapper such as DeepSpeed's ZeRO has replaced the parameters with flat tensors or "
            f"pieces, but this {rule._name} needs {need}. torch.distributed.fsdp.fully_shard "
            "(FSDP2) shards any rule. If these are whole tensors, add them with add_param_group"
        )


def check_marks(path: str, param: Tensor, rule: Rule) -> None:
    """Two of torch's wrappers do their work before there is an optimizer, but mark the tensors."""
    if steps_in_backward(param) and program_for(rule, "float32").totals:
        raise ValueError(
            f"{path!r} is stepped alone, during the backward pass, but this {rule._name} needs all "
            "gradients for the global norm, or another sum over the model"
        )
    if is_flattened(param) and (need := _need(rule, has_names=not is_flat_parameter(param))):
        raise ValueError(
            f"FullyShardedDataParallel has flattened {path!r}, but this {rule._name} needs {need}: "
            "use torch.distributed.fsdp.fully_shard (FSDP2)"
        )


def _need(rule: Rule, has_names: bool) -> str | None:
    if rule._parts or reads_shapes(rule):
        return "each tensor's own name and axes"
    if rule._has_int8:
        return "each tensor's own blocks for its int8 slots"
    program = program_for(rule, "float32")
    if program.totals:
        return "all gradients for the global norm (the wrapper can clip) or a sum over the model"
    if not program.is_elementwise:
        return "a norm or mean over whole tensors"
    if rule.no_decay and (rule.no_decay.max_rank is not None or not has_names):
        return "each tensor's own name and rank for no_decay (a group can set weight_decay=0)"
    return None


def _are_pieces(new: list[Tensor], lost: list[tuple[tuple[int, ...], bool]]) -> bool:
    shapes, before = Counter(tuple(x.shape) for x in new), Counter(shape for shape, _ in lost)
    if any(map(is_flattened, new)) or shapes in (before, Counter(x for x, used in lost if used)):
        return False
    is_flat = all(x.ndim == 1 for x in new)
    if is_flat and (len(new) != len(lost) or any(len(shape) != 1 for shape in before)):
        return True
    # A model that grows or is pruned has parameters of its own. A rank's piece is no model's.
    is_less = sum(x.numel() for x in new) < sum(math.prod(shape) for shape, _ in lost)
    is_cut = is_flat or not shapes <= before
    return is_less and is_cut and not any(isinstance(x, nn.Parameter) for x in new)


def _tensors(groups: Sequence[Group]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


def _mark(tensor: Tensor) -> _Mark:
    return id(tensor), tuple(tensor.shape)
