"""The torch.optim.Optimizer that runs any rule."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lion_core import Rule
from lion_core._dtypes import check_parameter, name_of, working
from lion_core._settings import DEFAULT

from . import _capture, _foreign, _groups, _loading, _sharding
from ._groups import Group
from ._plan import State
from ._step import take_step
from ._stepper import Stepper
from ._ways import Choice


class RuleOptimizer(torch.optim.Optimizer):
    """Subclasses name their rule, and spell out its arguments."""

    _kind: ClassVar[type[Rule]]
    _zero: Callable[[], Any] = staticmethod(lambda: None)  # The ZeroRedundancyOptimizer, if any.

    def __init__(self, params: ParamsT, arguments: Mapping[str, Any]) -> None:
        """`arguments` is a constructor's `locals()`."""
        ignored = ("self", "params", "__class__")
        given = {k: v for k, v in arguments.items() if k not in ignored and v is not DEFAULT}
        given = _foreign.translate(self._kind, given)
        settings = _groups.settings_of(_groups.rule_of(self._kind, given), given)
        del settings["rule_id"]  # Tools build a twin with `type(optimizer)(params, **defaults)`.
        super().__init__(params, {**settings, **vars(Choice.of(given))})
        _groups.check_patterns(self._kind, self.param_groups)
        self._steppers: dict[int, Stepper] = {}
        if (zero := _sharding.enclosing_zero()) is not None:
            self._zero = weakref.ref(zero)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.defaults.pop("differentiable", None)  # torch adds it, and we take no such argument.
        self._steppers = {}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, which may override any setting but `like`. A bad group is not added."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, got {type(param_group).__name__}")
        if param_group.get("like", self.defaults["like"]) != self.defaults["like"]:
            raise ValueError("like applies to the whole optimizer; in a group, set the switches")
        original = dict(param_group)
        translated = _foreign.translate(self._kind, original)
        group = {**self.defaults, **translated}
        group |= _groups.settings_of(_groups.rule_of(self._kind, group), group)
        group["updates"] = int(self.param_groups[0]["updates"]) if self.param_groups else 0
        Choice.of(group)

        super().add_param_group(group)
        self.param_groups.pop()
        self._check_parameters(group)
        # As in torch.optim, the caller's dict becomes the group.
        param_group.clear()
        param_group.update({"params": group["params"], **group})
        self.param_groups.append(param_group)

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
        self._step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The state, in a form that `torch.load(weights_only=True)` opens."""
        for group in self.param_groups:  # A user may have assigned a Clip or a NumPy number.
            group |= _groups.at_rest(self._kind, group)[0]
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state or a stock optimizer's. If it does not fit, nothing changes."""
        # The base class would cast slots to the parameters' dtype, and check no shape.
        state_dict = state_dict.copy()
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        groups, state = _loading.read(self._kind, self.param_groups, state_dict)
        self.__setstate__({"state": defaultdict(dict, state), "param_groups": groups})
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _check_parameters(self, group: Group) -> None:
        seen: set[Tensor] = set()
        paths = _groups.paths_of(group, len(self.param_groups))
        for path, param in zip(paths, group["params"], strict=True):
            check_parameter(path, name_of(param.dtype))
            if param in seen:
                raise ValueError(f"parameter {path!r} appears twice in its group")
            seen.add(param)
        _groups.tensor_rules(_groups.rule_of(self._kind, group), group)

    @torch.compiler.disable  # The step is one kernel already, and tracing it would take minutes.
    @torch.no_grad()
    def _step(self) -> None:
        works, states = [], []
        fresh: dict[Tensor, State] = {}
        for number, group in enumerate(self.param_groups):
            if number not in self._steppers:
                self._steppers[number] = Stepper(self._kind)
            prepared = self._steppers[number].prepare(group, number, self.state)
            works += prepared[0]
            states += prepared[1]
            fresh |= prepared[2]

        if not self._is_dummy_step():
            take_step(works, self._peers())
            _capture.advance(states, "step")
            _capture.advance(self.param_groups, "updates")
        for param, state in fresh.items():
            self.state[param].update(state)

    def _is_dummy_step(self) -> bool:
        """Trainers create state with a first step at lr 0 on zeros. It must not shift the run."""
        if any(self.state.values()) or any(g["lr"] or g["updates"] for g in self.param_groups):
            return False
        groups = (self._zero() or self).param_groups
        moving = [param for group in groups for param in group["params"] if param.grad is not None]
        return _sharding.gradients_are_zero(moving)

    def _peers(self) -> _sharding.Peers | None:
        """Under ZeroRedundancyOptimizer, the ranks that hold the rest of the global norm."""
        zero = self._zero()
        if zero is None:
            return None
        clips = [_groups.rule_of(self._kind, group).clip for group in self.param_groups]
        clipped = [
            param
            for group, clip in zip(zero.param_groups, clips, strict=True)
            if clip and clip.global_norm
            for param in group["params"]
            if param.grad is not None
        ]
        devices = {working(name_of(param.dtype)): param.device for param in clipped}
        return _sharding.Peers(zero.process_group, devices)
