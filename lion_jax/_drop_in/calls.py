"""Which rule a call of one of optax's factories asks for, according to the rules' dialects."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial, reduce
from numbers import Real
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from lion_core import Rule
from lion_core._frontend import OPTAX_SLOT_DTYPES, Dialect, argument_names
from lion_core._util.dtypes import SUPPORTED

from .._engine.arguments import is_live, resolve
from .._engine.transformation import Transformation
from .._engine.unsupported import UnsupportedError

#: optax's names for the choice of the tensors to decay.
MASKS = ("mask", "weight_decay_mask")


class Meaning(NamedTuple):
    """A rule that one of optax's factories computes, while its other arguments are `usual`."""

    kind: type[Rule]
    dialect: Dialect
    usual: dict[str, Any]

    @property
    def taken(self) -> dict[str, str]:
        """optax's arguments that are settings of the rule, each with its setting."""
        names = argument_names(self.kind, "optax")
        return {name: x for x in self.dialect.arguments.split() for name in names.get(x, ())}

    @property
    def options(self) -> list[str]:
        """Our own arguments: the settings that the factory has no say in."""
        dialect, main = self.dialect, self.kind.dialects["optax"]
        decided = {*dialect.arguments.split(), *(setting for setting, _ in dialect.options)}
        decided |= {x for each in main.variants for x in each.settings if x in dialect.settings}
        names = argument_names(self.kind, "optax").items()
        return [name for setting, own in names if setting not in decided for name in own]

    def unsaid(self, arguments: Mapping[str, Any]) -> list[str]:
        """The arguments that ask for something else than this rule."""
        said = {*self.taken, *MASKS, *OPTAX_SLOT_DTYPES}
        said |= {name for asked in self._chosen(arguments).values() for name in asked}
        return [k for k, x in arguments.items() if k not in said and not _is(x, self.usual[k])]

    def transformation(
        self, arguments: Mapping[str, Any], own: Mapping[str, Any]
    ) -> Transformation:
        """For a call with all of optax's arguments, and our `own` options."""
        for name in OPTAX_SLOT_DTYPES:
            check_slot_dtype(arguments.get(name))
        names, chosen = argument_names(self.kind, "optax"), self._chosen(arguments)
        settings = {**self.dialect.settings, **dict(chosen.keys())}
        given = {names[x][0]: value for x, value in settings.items() if not names[x][1:]}
        used = {name for asked in chosen.values() for name in asked}
        for name in (self.taken.keys() - used) & arguments.keys():
            given[name] = self._as_ours(self.taken[name], arguments[name])
        given["mask"] = next((arguments[name] for name in MASKS if name in arguments), None)
        found = resolve(self.kind, {**given, "like": "optax", "kahan": False, **own})
        unless = self.dialect.unless
        if unless and all(getattr(found.rule, name) == x for name, x in unless.items()):
            raise UnsupportedError(f"optax has another formula than ours with {_spelled(unless)}")
        return found

    def _chosen(self, arguments: Mapping[str, Any]) -> dict[tuple[str, Any], Mapping[str, Any]]:
        return {
            option: asked
            for option, asked in self.dialect.options.items()
            if all(name in arguments and _is(arguments[name], x) for name, x in asked.items())
        }

    def _as_ours(self, setting: str, value: Any) -> Any:
        """An array is read at run time, where it may be negative, and keeps its slot at 0."""
        if value is None and setting == "lr":
            return np.array(-1.0)  # optax then leaves out the minus sign too.
        if setting in ("lr", "weight_decay") and isinstance(value, Real) and value < 0:
            return np.array(value, float)
        if not self.kind._settings()[setting].term:
            return value
        if value is None:
            return 0.0
        return np.array(0.0) if _is(value, 0) and _adds_slot(self.kind, setting) else value


def stock_factory(path: str) -> Any:
    """None if the installed optax lacks it."""
    return reduce(lambda x, name: getattr(x, name, None), path.split(".")[1:], optax)


def defaults_of(factory: Callable[..., Any]) -> dict[str, Any]:
    return {name: x.default for name, x in inspect.signature(factory).parameters.items()}


def meanings(rules: Iterable[type[Rule]]) -> dict[str, list[Meaning]]:
    """By the factory's path. `nadam` is `adam` with an argument bound, so they share theirs."""
    own, base = {}, {}
    for kind in rules:
        for dialect in kind.dialects["optax"]._family() if "optax" in kind.dialects else ():
            if (path := dialect.optimizer) and (factory := stock_factory(path)):
                own[path] = Meaning(kind, dialect, defaults_of(factory))
                base[path] = getattr(factory, "func", factory)
    return {
        path: [own[path], *(own[x] for x in own if x != path and base[x] is base[path])]
        for path in sorted(own)
    }


def transformation_for(
    choices: list[Meaning], arguments: Mapping[str, Any], own: Mapping[str, Any]
) -> Transformation:
    """Raises UnsupportedError if no rule computes what the call asks for."""
    nearest = min(choices, key=lambda each: len(each.unsaid(arguments)))
    if unsaid := nearest.unsaid(arguments):
        raise UnsupportedError(
            f"no rule has {_spelled({name: arguments[name] for name in unsaid})}"
        )
    return nearest.transformation(arguments, own)


def plainly(factory: Callable[..., Any], arguments: Mapping[str, Any]) -> Callable[[], Any]:
    """A call of optax's factory without its mask, schedules and arrays."""

    def plain(name: str, value: Any) -> Any:  # A dtype can be called too.
        return None if name in MASKS else 0.5 if is_live(value) and "dtype" not in name else value

    return partial(factory, **{name: plain(name, value) for name, value in arguments.items()})


def check_slot_dtype(dtype: Any) -> None:
    """To optax, int8 means whole numbers and not codes."""
    if dtype is not None and np.dtype(dtype).name not in SUPPORTED:
        raise UnsupportedError(f"a slot has dtype {np.dtype(dtype)}, which is no rule's")


def _spelled(arguments: Mapping[str, Any]) -> str:
    return " and ".join(f"{name}={value!r}" for name, value in arguments.items())


def _is(value: Any, constant: Any) -> bool:
    if isinstance(value, jax.core.Tracer) or (is_live(value) and np.shape(value) != ()):
        return False
    return bool(value == constant)


def _adds_slot(kind: type[Rule], term: str) -> bool:
    return [*kind().replace(**{term: 0.5}).slots] != [*kind().replace(**{term: 0.0}).slots]
