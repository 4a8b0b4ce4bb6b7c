"""What all of our torch optimizers share: a step, from groups that hold a rule's settings."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lion_core._backend import Rule, name_of, working
from lion_engines.torch import capture, sharding
from lion_engines.torch.counts import Counts
from lion_engines.torch.plan import State
from lion_engines.torch.step import Work, take_step

from .groups import Group, rule_of
from .pieces import Pieces, check_elementwise
from .rows import RowStepper, Write
from .stepper import Stepper


class Prepared(NamedTuple):
    """A step that is checked, and has changed nothing yet. `fresh` has the states that are new."""

    works: list[Work]
    counts: list[Counts]
    rows: list[Write]
    fresh: dict[Tensor, State]


class Stepping(torch.optim.Optimizer):
    _kind: ClassVar[type[Rule]]
    _zero: Callable[[], Any] = staticmethod(lambda: None)  # The ZeroRedundancyOptimizer, if any.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._pieces = Pieces([])
        super().__init__(*args, **kwargs)
        self._unchecked = self.param_groups  # A wrapper may show them one at a time.
        self._forget()
        if (zero := sharding.enclosing_zero()) is not None:
            self._zero = weakref.ref(zero)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_pieces" not in vars(self):  # A copy. Loading a state_dict comes here too.
            self._pieces = Pieces(self.param_groups)
        self._pieces.restart()
        self._unchecked = self.param_groups
        self._forget()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._pieces.accept(param_group["params"])

    def _engine_groups(self) -> list[Group]:
        """The groups as they are now, with the rule's settings under its names, and "updates"."""
        raise NotImplementedError

    def _kind_of(self, group: Mapping[str, Any]) -> type[Rule]:
        return self._kind

    def _rule_of(self, group: Group) -> Rule:
        """Of one of the `param_groups`."""
        return rule_of(self._kind_of(group), group)

    def _forget(self) -> None:
        """Drop what earlier steps have learnt of the groups and the state."""
        self._steppers: dict[tuple[int, int], Stepper] = {}  # By turn and group.
        self._rows: dict[int, RowStepper] = {}
        self._dense: set[int] = set()  # The groups whose last step found nothing new or sparse.

    def _stepper(self, number: int, traced: bool) -> Stepper:
        steppers = {} if traced else self._steppers  # Nothing that a trace makes may outlive it.
        key = self._pieces.turn(self.param_groups) if self._pieces.found else 0, number
        if key not in steppers:
            steppers[key] = Stepper(self._kind_of(self.param_groups[number]), traced)
        return steppers[key]

    def _prepare(
        self, groups: Sequence[Group], state: Mapping[Tensor, State], traced: bool
    ) -> Prepared:
        prepared = Prepared([], [], [], {})
        if self._pieces.found:
            groups = self._pieces.rewound(self.param_groups, groups)

        def check() -> None:
            if not prepared.fresh:  # Else an earlier group has had it done.
                self._check_pieces()

        for number, group in enumerate(groups):
            stepper = self._stepper(number, traced)
            if not traced and number not in self._dense:
                rows = self._rows.get(number) or self._rows.setdefault(number, RowStepper())
                rest, writes, fresh = rows.prepare(
                    groups, number, state, stepper.read_settings(group)
                )
                prepared.rows.extend(writes)
                prepared.fresh.update(fresh)
                if rest is None:
                    continue
                group = rest
            works, counts, fresh = stepper.prepare(group, number, state, check)
            prepared.works.extend(works)
            prepared.counts.append(counts)
            prepared.fresh.update(fresh)
            if fresh:  # As with any sparse gradient that the dense step gets.
                self._dense.discard(number)
            elif number in self._rows and not self._rows[number].has_seen_any:
                self._dense.add(number)
        return prepared

    def _check_pieces(self) -> None:
        self._pieces.look(self.param_groups)
        for group in (*self.param_groups, *self._unchecked) if self._pieces.found else ():
            check_elementwise(self._rule_of(group))
        self._unchecked = []

    def _end_step(self, counts: bool = True) -> None:
        """Advance the "updates" of the groups, once in all turns of a step."""
        due = self._pieces.end_turn(self.param_groups)
        if counts:
            capture.advance(due, "updates")

    def _take(self, prepared: Prepared, groups: Sequence[Group]) -> None:
        peers = self._peers(groups)
        if prepared.works or peers:
            take_step(prepared.works, peers)
        for write in prepared.rows:
            write()
        for counts in prepared.counts:
            counts.advance()

    def _moves_nothing(self) -> bool:
        """Whether this is a step at lr 0 on zeros, with which trainers have the state created."""
        if self._pieces.found or any(group["lr"] for group in self.param_groups):
            return False
        groups = (self._zero() or self).param_groups
        moving = [param for group in groups for param in group["params"] if param.grad is not None]
        return sharding.gradients_are_zero(moving)

    def _peers(self, groups: Sequence[Group]) -> sharding.Peers | None:
        """Under ZeroRedundancyOptimizer, the ranks that hold the rest of the global norm."""
        zero = self._zero()
        if zero is None:
            return None
        clips = [rule_of(self._kind_of(group), group).clip for group in groups]
        clipped = [
            param
            for group, clip in zip(zero.param_groups, clips, strict=True)
            if clip and clip.global_norm
            for param in group["params"]
            if param.grad is not None
        ]
        devices = {working(name_of(param.dtype)): param.device for param in clipped}
        return sharding.Peers(zero.process_group, devices)
