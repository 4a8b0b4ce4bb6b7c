"""Reading a group of one of torch.optim's classes as the settings of its rule."""

import inspect
from functools import cached_property
from typing import Any

import torch

from lion_core import Rule
from lion_core._frontend import foreign, scheduled, stock_settings
from lion_core._util.dtypes import name_of
from lion_engines.torch.unsupported import Unsupported

from .._optim.groups import STOCK_STORAGE, Group

# These choose among torch's implementations of one formula. Ours all give the same values.
_HINTS = ("foreach", "fused")


class Spelling:
    """How a class of torch.optim writes a rule's settings.

    A tuple that is no setting stands for numbered ones: `eps=(a, b)` for `eps1` and `eps2`.

    Attributes:
        own: The settings that it has no argument for, with their defaults.
    """

    def __init__(self, kind: type[Rule], stock: Any) -> None:
        self.kind, self.stock, self.dialect = kind, stock, kind.dialects["torch"]
        arguments = inspect.signature(stock).parameters
        self._is_capturable = "capturable" in arguments
        defaults = kind._defaults() | kind._preset("torch") | {"kahan": False}
        keys = {name: self.dialect.names.get(name, name) for name in stock_settings(kind, "torch")}
        self._keys = {name: key for name, key in keys.items() if key in arguments}
        self._flags = [name for name in self._keys if isinstance(defaults[name], bool)]
        tuples = {
            key: [f"{key}{at + 1}" for at in range(len(about.default))]
            for key, about in arguments.items()
            if isinstance(about.default, tuple) and key not in self._keys.values()
        }
        self._tuples = {key: names for key, names in tuples.items() if {*names} <= defaults.keys()}
        self._options = {
            choice: asked
            for choice, asked in self.dialect.options.items()
            if asked.keys() <= arguments.keys()
        }
        taken = {*arguments, *self._keys, *(name for name, _ in self._options)}
        taken = taken.union(*self._tuples.values())
        self.own = {name: value for name, value in defaults.items() if name not in taken}

    def translated(self, group: Group, own: Group) -> Group:
        """A group as our engine reads it. Of our settings it may override those in `own`."""
        ours = {"params": group["params"], "like": "torch", "kahan": False, STOCK_STORAGE: True}
        for name, key in self._keys.items():
            ours[name] = group[key]
        for name in self._flags:
            ours[name] = bool(ours[name])
        for key, names in self._tuples.items():
            ours.update(zip(names, group[key], strict=True))
        if ours.get("eps1", 0) is None:
            ours["eps1"] = default_eps1(group["params"])
        for (name, value), asked in self._options.items():
            if _asks(group, asked):
                ours[name] = value
        for name, default in own.items():
            ours[name] = group.get(name, default)
        self.refuse_schedules(ours)
        if self._is_capturable:
            ours["capturable"] = bool(group.get("capturable"))
        elif self.dialect.counts != "state":
            ours["capturable"] = None
        if "param_names" in group:
            ours["param_names"] = group["param_names"]
        ours["updates"] = group.get("updates", 0) if "schedule" in own else 0
        return ours

    def refuse_schedules(self, settings: Group) -> None:
        scheduled.refuse_in_drop_in({**settings, "params": None}, f"lion_torch.{self.kind._name}")

    def spelled(self, settings: Group) -> Group:
        """A group of our own class, with torch's keys in place of ours."""
        group = dict(settings)
        group |= {key: group.pop(name) for name, key in self._keys.items()}
        for key, names in self._tuples.items():
            group[key] = tuple(map(group.pop, names))
        return {k: x for k, x in group.items() if k not in dict(self._options.keys())} | self.flags(
            settings
        )

    def flags(self, settings: Group) -> Group:
        """torch's flags for those of these settings that it has one for."""
        if settings.get("decay") == "cautious" and "decay" not in self.own:
            raise ValueError(
                f"this drop-in takes no cautious decay: use lion_torch.{self.kind._name}"
            )
        return {
            key: flag if settings[name] == value else not flag
            for (name, value), asked in self._options.items()
            for key, flag in asked.items()
            if name in settings
        }

    def check(self, group: Group) -> None:
        """Refuse a group that uses an option of torch's which the rule knows nothing of."""
        for beta in group.get("betas", ()) if group.get("capturable") else ():
            if isinstance(beta, torch.Tensor) and not beta.is_cpu:  # A replay must read it.
                raise Unsupported("betas that are tensors on a device cannot be captured")
        for key, usual in self._others.items():
            value = group.get(key, usual)
            is_usual = value == usual or not (value or usual)
            if not (is_usual or any(key in x and _asks(group, x) for x in self._options.values())):
                raise Unsupported(f"{key}={value!r} is not supported")

    @cached_property
    def _others(self) -> Group:
        """Only an instance shows all keys: an `AdamW` has one that it takes no argument for."""
        known = {*_HINTS, "capturable", *self._keys.values(), *self._tuples}
        defaults = self.stock([torch.empty(0, 0, device="cpu")]).defaults
        return {key: value for key, value in defaults.items() if key not in known}


def default_eps1(params: list[torch.Tensor]) -> float | None:
    first = next((x for x in params if x.requires_grad or x.grad is not None), None)
    return None if first is None else foreign.adafactor_eps1(name_of(first.dtype))


def _asks(group: Group, arguments: Any) -> bool:
    return all(group.get(key) == value for key, value in arguments.items())
