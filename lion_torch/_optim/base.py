"""Our own classes, whose groups hold a rule's settings under the rule's names."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from lion_core import Schedule
from lion_core._frontend import foreign
from lion_core._util.checks import DEFAULT
from lion_core._util.dtypes import check_parameter, name_of
from lion_engines.torch.modes import Choice

from . import groups as _groups
from . import loading, migration, shared
from .groups import Group
from .optimizer import Optimizer


class RuleOptimizer(Optimizer):
    """Subclasses name their rule, and spell out its arguments."""

    def __init__(self, params: ParamsT, arguments: Mapping[str, Any]) -> None:
        """`arguments` is a constructor's `locals()`."""
        ignored = ("self", "params", "__class__")
        given = {k: v for k, v in arguments.items() if k not in ignored and v is not DEFAULT}
        given = foreign.translate(self._kind, given)
        settings = _groups.settings_of(_groups.new_rule(self._kind, given), given)
        del settings["rule_id"]  # Tools build a twin with `type(optimizer)(params, **defaults)`.
        super().__init__(params, {**settings, **vars(Choice.of(given))})
        self._check_patterns()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.defaults.pop("differentiable", None)  # torch adds it, and we take no such argument.
        migration.unpickled(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, which may override any setting but `like`. A bad group is not added."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, got {type(param_group).__name__}")
        self._adopt_groups()
        kind, like = self._kind_of(param_group), self._defaults_for(param_group)["like"]
        if (param_group.get("rule_id"), param_group.get("like")) != (kind._id, like):
            param_group = _groups.inherited(kind, param_group) or param_group
        group = self._completed(param_group)
        _groups.new_rule(kind, _groups.unlabelled(group))  # A new group starts from 0 up.

        lacking = self.defaults.keys() - group.keys()
        super().add_param_group(group)
        self.param_groups.pop()
        group = {key: value for key, value in group.items() if key not in lacking}
        self._check_parameters(group)
        rule = self._rule_of(group)  # The dict may have served another run.
        group = {key: value for key, value in group.items() if key not in rule._shared}
        shared.start(group, rule, self.param_groups)
        # As in torch.optim, the caller's dict becomes the group, unless another optimizer has it.
        param_group.clear()
        param_group.update({"params": group["params"], **group})
        self.param_groups.append(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state or a stock optimizer's. If it does not fit, nothing changes."""
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._import(saved)):
            super().load_state_dict(state_dict)

    def _import(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The checked state. The base class would cast slots that a group's "params" refer to."""
        self._adopt_groups()
        groups, state = loading.read(self._kind_of, self.param_groups, saved)
        unnumbered = [{**group, "params": [None] * len(group["params"])} for group in groups]
        return {"state": state, "param_groups": unnumbered}

    def _export(self, saved: dict[str, Any]) -> None:
        """Give a state_dict plain counts, and what a stock optimizer needs to go on from it."""
        groups, state = saved["param_groups"], saved["state"]
        super()._export(saved)
        for group in groups:
            group |= {x: float(group[x]) for x in self._rule_of(group)._shared if x in group}
            group |= foreign.stock_options(self._kind_of(group), group)
            for key in state.keys() & group["params"]:
                step = state[key].get("step")
                if isinstance(step, Tensor) and step.is_floating_point():  # Not a capturable one.
                    state[key] = {**state[key], "step": int(step)}

    def _defaults_for(self, group: Group) -> Group:
        return self.defaults

    def _completed(self, given: Group) -> Group:
        """A copy of a new group, with every setting."""
        kind, defaults = self._kind_of(given), self._defaults_for(given)
        if given.get("like", defaults["like"]) != defaults["like"]:
            raise ValueError("like applies to the whole optimizer; in a group, set the options")
        if isinstance(given.get("lr"), Schedule):
            defaults = {**defaults, "schedule": None}
        group = {**defaults, **foreign.translate(kind, given)}
        _groups.check_labels(kind, group, defaults)
        group |= _groups.settings_of(_groups.rule_of(kind, group), group)
        group |= _groups.without_momentum(kind, group)
        group["updates"] = next((int(g["updates"]) for g in self.param_groups if "updates" in g), 0)
        Choice.of(group)
        return group

    def _adopt_groups(self) -> None:
        """Complete the groups that were put straight into `param_groups`, and follow a cycle."""
        for group in self.param_groups:
            if "updates" not in group:
                others = {id(p) for g in self.param_groups if g is not group for p in g["params"]}
                if not others.isdisjoint(map(id, group["params"])):
                    raise ValueError("some parameters appear in more than one parameter group")
                group |= self._completed(group)
            if "max_momentum" in group or _groups.HAS_MOMENTUM in group:
                _groups.follow_cycle(self._kind_of(group), group)

    def _make_plain(self, group: Group) -> None:
        group |= _groups.settings_of(self._rule_of(group), group)

    def _check_parameters(self, group: Group) -> None:
        seen: set[Tensor] = set()
        paths = _groups.paths_of(group, len(self.param_groups))
        for path, param in zip(paths, group["params"], strict=True):
            if not _groups.is_inert(param):
                check_parameter(path, name_of(param.dtype))
            if param in seen:
                raise ValueError(f"parameter {path!r} appears twice in its group")
            seen.add(param)
        _groups.tensor_rules(self._rule_of(group), group)

    def _check_patterns(self) -> None:
        _groups.check_patterns(map(self._rule_of, self.param_groups), self.param_groups)

    def _is_dummy_step(self) -> bool:
        begun = any(isinstance(state, dict) and "step" in state for state in self.state.values())
        if begun or any(group["lr"] or group["updates"] for group in self.param_groups):
            return False
        return self._moves_nothing()
