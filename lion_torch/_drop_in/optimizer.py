"""The step that a class of torch.optim gets from us. Its constructor, groups and state stay."""

import warnings
from typing import Any, ClassVar

import torch

from lion_core import Clip, NoDecay, Rule, Schedule
from lion_engines.torch.checks import State
from lion_engines.torch.private import leave_unscaling_to_the_scaler
from lion_engines.torch.runners.addresses import check_storage, is_tracing
from lion_engines.torch.unsupported import Unsupported

from .._optim import groups as _groups
from .._optim import migration
from .._optim.groups import Group
from .._optim.layout import StockLayout
from .._optim.optimizer import Optimizer
from .._optim.stepper import Stepper
from . import loading, stock_step
from .spelling import Spelling


class DropIn(Optimizer):
    """It comes before torch's class among the bases."""

    _spelling: ClassVar[Spelling]
    _own: Group  # Those of our settings that the constructor got. Only they are keys of a group.
    _layout: StockLayout
    _warned = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._spelling.refuse_schedules(kwargs)
        own = {name: kwargs.pop(name) for name in self._spelling.own if name in kwargs}
        own = {name: own.get(name, self._spelling.own[name]) for name in loading.with_rounding(own)}
        self._own = dict.fromkeys(own)
        super().__init__(*args, **kwargs)
        leave_unscaling_to_the_scaler(self)
        if own:
            self._own = self._plain({**self.defaults, **own, "params": []})
            self.defaults.update(self._own)
            self._make_groups_plain()
            _groups.check_patterns(map(self._rule_of, self.param_groups), self.param_groups)
        if own.get("slot_dtype") or own.get("kahan"):
            self.state.clear()  # Adagrad's, which torch has made in its own storage.
        try:
            stock_step.check_replaceable(self, self._spelling.stock)
            stepper = Stepper(is_tracing())
            groups = stepper.read(self, self.param_groups)
            for group, settings in zip(groups, stepper.settings, strict=True):
                self._layout.widen(self.state, group, settings.checked.rule)
        except Unsupported as obstacle:
            self._announce(obstacle, stacklevel=4)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_own": self._own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if state.get("_own") and "rounding" not in self._own:  # A pickle of version 0.1.
            saved = {"state": {}, "param_groups": self.param_groups}
            migration.drop_in_unpickled(
                self, *loading.read_groups(self._spelling, self.param_groups, self._own, saved)
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            param_group = _groups.inherited(self._kind, param_group) or param_group
        super().add_param_group(param_group)
        try:
            self._check_keys(param_group)
            if self._own.keys() & self.defaults.keys():  # Else the constructor is yet to do that.
                self._make_plain(param_group)
        except Exception:
            self.param_groups.pop()
            raise

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch loads what it would keep as it is. Our settings and the slots follow."""
        own, slots = dict(self._own), dict[torch.Tensor, State]()

        def before(_: Any, saved: dict[str, Any]) -> dict[str, Any]:  # After the user's hooks.
            if _sizes(saved["param_groups"]) != _sizes(self.param_groups):
                return saved  # torch refuses it.
            self._make_groups_plain()
            groups, found = loading.read_groups(self._spelling, self.param_groups, own, saved)
            own.update(found)
            state = dict(saved["state"])
            for key, path, param, rule in loading.tensors(
                self._spelling, self.param_groups, own, groups
            ):
                if state.get(key):
                    state[key], slots[param] = self._layout.divide(path, param, rule, state[key])
            return {**saved, "state": state, "param_groups": groups}

        def after(_: Any) -> None:
            self._own = own
            self.defaults |= own | self.defaults
            self._forget()
            for param, its in slots.items():
                self.state[param].update(its)

        with (
            self.register_load_state_dict_pre_hook(before),
            self.register_load_state_dict_post_hook(after, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _forget(self) -> None:
        super()._forget()
        departures = self._own.keys() - Rule._settings().keys()
        self._layout = StockLayout(self._spelling.dialect, departures)
        self._counts_updates = "schedule" in self._own
        self._keys = [key for key in {**self.defaults, **self._own} if key != "lr"]

    def _keys_of(self, group: Group) -> list[str]:
        return self._keys

    def _translated(self, group: Group) -> Group:
        return self._spelling.translated(group, self._own)

    def _checked_group(self, group: Group) -> Group:
        self._spelling.check(group)
        return self._translated(group)

    def _plain(self, group: Group) -> Group:
        """Our settings in a group, checked, as `torch.load(weights_only=True)` opens them."""
        ours = self._translated(group)
        settings = _groups.settings_of(_groups.rule_of(self._kind, ours), ours)
        return {name: settings[name] for name in self._own}

    def _make_plain(self, group: Group) -> None:
        if not self._own:
            return
        _groups.check_labels(self._kind, self._translated(group), self._own)
        group |= self._plain(group)
        if "schedule" in self._own and "updates" not in group:
            known = next((x["updates"] for x in self.param_groups if "updates" in x), None)
            group["updates"] = (
                _groups.most_steps(self.param_groups, self.state) if known is None else known
            )

    def _check_keys(self, group: Group) -> None:
        """torch lets a script keep anything in a group, but these can only be meant for us."""
        for name in self._spelling.own.keys() - self._own.keys():
            if isinstance(group.get(name), Clip | NoDecay | Schedule):
                raise ValueError(
                    f"a group sets {name!r}, so the optimizer must too: pass {name}=None to it"
                )

    def _begin_step(self, traced: bool) -> bool:
        if traced and not self._own:
            return False  # There are no values to differ.
        stock_step.check_replaceable(self, self._spelling.stock)
        for group in self.param_groups if self._counts_updates else ():
            if "updates" not in group:  # It was put straight in.
                self._make_plain(group)
        return True

    def _is_dummy_step(self) -> bool:
        """Without a state, each distributed checkpoint takes one."""
        return not self.state and self._moves_nothing()

    def _stock_step(self) -> None:
        stock_step.take(self, self._spelling.stock)

    def _fall_back(self, obstacle: Unsupported) -> None:
        """But not with a tensor whose storage was freed, on which torch's step would crash."""
        for number, group in enumerate(self.param_groups):
            for path, param in zip(_groups.paths_of(group, number), group["params"], strict=True):
                tensors = {"data": param, "gradient": param.grad, **self.state.get(param, {})}
                for name, x in tensors.items() if param.grad is not None else ():
                    if isinstance(x, torch.Tensor):
                        check_storage(f"the {name} of {path!r}", x)
        self._announce(obstacle, stacklevel=1)

    def _announce(self, obstacle: Unsupported, stacklevel: int) -> None:
        """Announce torch's step, if that can do all that was asked for."""
        stock = f"torch.optim.{self._spelling.stock.__name__}"
        if lacking := self._own.keys() - {"rounding"}:
            raise Unsupported(
                f"{obstacle}. {stock} cannot take the step either, as it has no {min(lacking)}"
            ) from None
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{stock} takes this optimizer's steps, and not lion-suite: {obstacle}",
                stacklevel=stacklevel,
            )


def _sizes(groups: list[Group]) -> list[int]:
    return [len(group["params"]) for group in groups]
