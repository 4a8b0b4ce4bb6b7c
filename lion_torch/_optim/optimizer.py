"""The front end of all our torch optimizers.

A subclass gives it a dialect, by translating its groups, and the layout of its state.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, ClassVar, overload

import torch
from torch import Tensor

from lion_core import Rule
from lion_core._frontend import Form, program_for, reads_shapes
from lion_core._util.dtypes import name_of, working
from lion_engines.torch import capture, sharding
from lion_engines.torch.int8_slot import Int8Slot, saved_values
from lion_engines.torch.private import is_flattened, is_observed
from lion_engines.torch.runners.addresses import is_tracing
from lion_engines.torch.step import take_step
from lion_engines.torch.unsupported import Unsupported

from . import checkpoints, shared
from .groups import Group, rule_of
from .layout import StateLayout
from .pieces import Pieces, check_elementwise
from .settings import own_keys
from .stepper import Stepper

# The wrappers that only hand calls on, and the attribute that holds the optimizer.
_WRAPPERS = {"AcceleratedOptimizer": "optimizer", "LightningOptimizer": "_optimizer"}


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside accelerate's or Lightning's wrapper, or else the argument."""
    for kind in type(optimizer).__mro__:
        if kind.__name__ in _WRAPPERS:
            return unwrapped(getattr(optimizer, _WRAPPERS[kind.__name__]))
    return optimizer


class Optimizer(torch.optim.Optimizer):
    _kind: ClassVar[type[Rule]]
    _layout = StateLayout()
    _counts_updates = True  # Whether the groups have the "updates" that index our schedule.
    _zero: Callable[[], Any] = staticmethod(lambda: None)  # The ZeroRedundancyOptimizer, if any.
    _backward: Any  # `step_in_backward`'s hooks or None. A default would hide them from a proxy.
    _watchers: list[Callable[[], bool]]  # Whether an audit or a trace needs the coming gradients.

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self._pieces, self._watchers, self._backward = Pieces([]), [], None
        if (zero := sharding.zero_of(params)) is not None:
            self._zero = weakref.ref(zero)
        super().__init__(params, *args, **kwargs)
        self._forget()

    def __getstate__(self) -> dict[str, Any]:
        if self._backward:
            self._backward.check_between_steps("half of a step cannot be copied")
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_pieces" not in vars(self):  # A copy. Loading a state_dict comes here too.
            self._pieces, self._watchers, self._backward = Pieces(self.param_groups), [], None
        self._pieces.restart()
        if self._backward:
            self._backward.restart()
        self._forget()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._pieces.accept(param_group["params"])

    @staticmethod
    def profile_hook_step(func: Any) -> Any:
        """torch's wrapper takes as long as a small model's step, so it runs only if needed."""
        hooked = torch.optim.Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: Any, *args: Any, **kwargs: Any) -> Any:
            return (hooked if is_observed(self) else func)(self, *args, **kwargs)

        return step

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient. If anything is wrong, nothing changes."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not (self._backward.finish() if self._backward else self._stepped()):
            self._stock_step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients, or fill them with zeros."""
        if self._backward:
            self._backward.zero_grad(set_to_none)
        super().zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """The state, in a form that `torch.load(weights_only=True)` opens."""
        if self._backward:
            self._backward.check_between_steps("half of a step cannot be saved")
        self._make_groups_plain()  # A user may have assigned a Clip or a NumPy number.
        with self.register_state_dict_post_hook(lambda _, saved: self._export(saved), prepend=True):
            return super().state_dict()

    # The dialect. These are for groups in our own spelling.

    def _kind_of(self, group: Mapping[str, Any]) -> type[Rule]:
        return self._kind

    def _keys_of(self, group: Group) -> Sequence[str]:
        """Those that decide its translation, but for the lr."""
        return own_keys(self._kind_of(group))

    def _translated(self, group: Group) -> Group:
        """With the rule's settings under its names, and "updates"."""
        return group

    def _checked_group(self, group: Group) -> Group:
        """Translated, unless it asks for what no rule covers."""
        return group

    def _make_plain(self, group: Group) -> None:
        """Put its settings in the form that `torch.load(weights_only=True)` opens."""
        raise NotImplementedError

    def _adopt_groups(self) -> None:
        """Complete the groups that were put straight into `param_groups`."""

    # Around a step.

    def _begin_step(self, traced: bool) -> bool:
        """Whether the step is ours to take."""
        self._adopt_groups()
        return True

    def _is_dummy_step(self) -> bool:
        """Trainers create state with a step that moves nothing. It must not shift the run."""
        raise NotImplementedError

    def _fall_back(self, obstacle: Unsupported) -> None:
        """Raise, unless `_stock_step` can do what ours cannot."""
        raise obstacle

    def _stock_step(self) -> None:
        raise NotImplementedError

    @torch.compiler.disable  # The step is one kernel already, and tracing it would take minutes.
    def _stepped(self, has_begun: bool = False) -> bool:
        """Take the step, or change nothing. It `has_begun` if tensors stepped in backward."""
        traced, groups = is_tracing(), self.param_groups
        try:
            if not self._begin_step(traced):
                return False
            turn = self._pieces.turn(groups) if self._pieces.found else 0
            stepper = Stepper(True) if traced else self._steppers[turn]  # A trace leaves nothing.
            works, fresh = stepper.prepare(self, self._pieces.rewound(groups) if turn else groups)
        except Unsupported as obstacle:
            self._fall_back(obstacle)
            return False
        is_dummy = self._counts_updates and not (traced or has_begun) and self._is_dummy_step()
        if not is_dummy or self._layout.is_stock:  # torch counts it in each tensor's state.
            totals = take_step(works, self._zero() and self._peers(stepper))
            stepper.advance()
            due: Sequence[Group] = groups
            if self._pieces.found:
                due = self._pieces.end_turn(groups, (x.checked.rule for x in stepper.settings))
            if stepper.has_shared:
                pairs = zip(groups, stepper.settings, strict=True)
                own = (x for x in pairs if due is groups or id(x[0]) in map(id, due))
                shared.advance(own, works, totals)
            if self._counts_updates and not is_dummy:
                capture.advance(due, "updates")
        for param, state in fresh.items():
            self.state.setdefault(param, {}).update(state)
        return True

    def _forget(self) -> None:
        """Drop what earlier steps have learnt of the groups and the state."""
        self._steppers: dict[int, Stepper] = defaultdict(partial(Stepper, False))  # By turn.
        self._unchecked = self.param_groups  # A wrapper may show them one at a time.

    def _rule_of(self, group: Group) -> Rule:
        return rule_of(self._kind_of(group), self._translated(group))

    def _make_groups_plain(self) -> None:
        self._adopt_groups()
        for group in self.param_groups:
            self._make_plain(group)

    def _engine_groups(self) -> list[Group]:
        self._adopt_groups()
        return list(map(self._translated, self.param_groups))

    def _check_pieces(self) -> None:
        self._pieces.look(self.param_groups)
        for group in (*self.param_groups, *self._unchecked) if self._pieces.found else ():
            check_elementwise(self._rule_of(group))
        self._unchecked = []

    def _moves_nothing(self) -> bool:
        """Whether this is a step at lr 0 on zeros."""
        if self._pieces.found or any(group["lr"] for group in self.param_groups):
            return False
        groups = (self._zero() or self).param_groups
        moving = [param for group in groups for param in group["params"] if param.grad is not None]
        return sharding.gradients_are_zero(moving)

    def _peers(self, stepper: Stepper) -> sharding.Peers:
        """Under ZeroRedundancyOptimizer, the ranks that add to the same totals."""
        zero, programs = self._zero(), {}
        for group, settings in zip(zero.param_groups, stepper.settings, strict=True):
            rule = settings.checked.rule
            if (by_shape := reads_shapes(rule)) or program_for(rule, "float32").totals:
                moving = (x for x in group["params"] if x.grad is not None)
                for x in {(x.dtype, by_shape and x.shape): x for x in moving}.values():
                    work = working(name_of(x.dtype))
                    programs[program_for(rule, work, form=Form(tuple(x.shape)))] = x.device
        return sharding.Peers(zero.process_group, programs)

    def _export(self, saved: dict[str, Any]) -> None:
        """8-bit slots become their values. Wrappers take no int16, so a sharded carry is cast."""
        checkpoints.fit_templates()
        is_flat = any(is_flattened(param) for x in self.param_groups for param in x["params"])
        for key, state in saved["state"].items():
            if not isinstance(state, dict):
                continue
            new = {name: saved_values(x) for name, x in state.items() if isinstance(x, Int8Slot)}
            carry = state.get("carry")
            if isinstance(carry, Tensor) and carry.dtype == torch.int16:
                new |= {"carry": carry.float()} if is_flat or sharding.placement(carry) else {}
            if new:
                saved["state"][key] = state | new
