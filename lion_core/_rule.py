"""What all rules share: resolving settings, JSON, and the way into the NumPy reference."""

import dataclasses
import json
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar, Self

from . import _reference, _schedule
from ._clip import Clip, kind_and_limit
from ._compile.program import program_for
from ._define.dialect import dialect
from ._ir.value import Value
from ._no_decay import NoDecay, check_no_decay
from ._reference import State
from ._schedule import Schedule, factor_at
from ._util.checks import (
    DEFAULT,
    flag,
    non_negative,
    one_of,
    record,
    refuse_unknown,
    setting,
    slot_dtypes,
)

_JSON_VERSION = 1

#: Every rule, by name.
RULES: dict[str, type["Rule"]] = {}

#: Symbols by name: a rule's slots `s`, or its hyper-parameters `h` with the step number `h.t`.
Symbols = SimpleNamespace


@dataclass(frozen=True)
class Rule:
    """An optimizer's formula and all its settings: frozen, validated and comparable.

    This is the rules' common type, for `isinstance` and `from_json`. Build a `Lion`, an `AdamW` or
    another of them: subclassing is not supported.

    A setting comes from the explicit argument, then from the dialect, then from the rule's default.
    Every rule takes these, beside its own:

    Args:
        like: A library whose formula and defaults to follow, such as "optax". After that it is
            only a label: rules compare by their settings.
        maximize: Ascend the gradient.
        decay: "l2" adds `weight_decay * p` to the gradient; "decoupled" adds it to the direction.
        schedule: A `Schedule`, whose factor multiplies the learning rate.
        clip: A `Clip`, which limits the gradients.
        clip_eps: Added to a norm before clipping divides by it.
        no_decay: A `NoDecay`, or name patterns, for the tensors that get no weight decay.
        slot_dtype: The dtype in which slots are stored: one for all, or a dict by slot. By default
            float32, or float64 for float64 parameters. Complex slots keep their parameter's dtype.
        kahan: Carry the rounding error of 16-bit parameters over to the next step.
    """

    #: Tells rules apart in saved state, so a number is never changed or used again.
    _id: ClassVar[int]

    lr: float = setting(1e-3, non_negative)
    _: KW_ONLY
    like: str | None = dataclasses.field(default=None, compare=False)
    maximize: bool = setting(False, flag)
    decay: str = setting("l2", one_of("l2", "decoupled"))
    schedule: Schedule | None = setting(None, record(Schedule, 'Schedule("cosine", 1000)'))
    clip: Clip | None = setting(None, record(Clip, "Clip(global_norm=1.0)"))
    clip_eps: float = setting(0.0, non_negative)
    no_decay: NoDecay | None = setting(None, check_no_decay)
    slot_dtype: Any = setting(None, slot_dtypes)
    kahan: bool = setting(True, flag)

    def __init_subclass__(cls, id: int | None = None) -> None:
        if id is not None:
            cls._id = id
            RULES[cls.__name__] = cls

    def __post_init__(self) -> None:
        if not hasattr(self, "_id"):
            raise TypeError(f"choose one of the rules: {', '.join(RULES)}")
        preset = dialect(self._name, self.like)
        for name, about in self._settings().items():
            value = getattr(self, name)
            if value is DEFAULT:
                value = preset.get(name, about.default)
            object.__setattr__(self, name, about.check(name, value))
        if isinstance(self.slot_dtype, tuple):
            owner = f"slot_dtype: this {self._name}"
            refuse_unknown(owner, dict(self.slot_dtype), list(self._slots()))

    def init(self, params: Any) -> State:
        """The state before the first step, for any nest of dicts, lists and tuples of arrays."""
        return _reference.init(self, params)

    def step(
        self, params: Any, grads: Any, state: State, lr: float | None = None
    ) -> tuple[Any, State]:
        """One step in NumPy. Returns new parameters and state, and changes no argument.

        A gradient of None leaves its tensor and slots alone. `lr` overrides the rule's, and the
        schedule multiplies it.
        """
        return _reference.step(self, params, grads, state, lr)

    def to_json(self) -> str:
        """The rule's name and every resolved setting."""
        return json.dumps(self._to_dict(), sort_keys=True)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The rule that `to_json` wrote.

        A missing setting takes the rule's own default, with a warning if its `like` has another.
        """
        try:
            text = text.removeprefix("\ufeff") if isinstance(text, str) else text
            data = json.loads(text, object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the rule is not valid JSON: {error}") from None
        rule = cls._from_dict(data)
        preset = dialect(rule._name, rule.like)
        if left_out := [n for n in preset if n not in data and getattr(rule, n) != preset[n]]:
            warnings.warn(
                f"in JSON, like={rule.like!r} is only a label, so we use our own default for "
                f"{', '.join(left_out)}. {rule._name}(like={rule.like!r}).to_json() has them all.",
                stacklevel=2,
            )
        return rule

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the settings alone, so that a later version can open it."""
        return {name: getattr(self, name) for name in ("like", *self._settings())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(self._defaults() | state)

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{k}={v!r}' for k, v in self._arguments().items())})"

    # What a rule's own file defines.

    def _slots(self) -> dict[str, str | None]:
        """The slots in their stored order, each with the setting that it starts at, or None: 0."""
        raise NotImplementedError

    def _update(self, p: Value, g: Value, s: Symbols, h: Symbols) -> Value:
        """The formula: assigns the new slots to `s`, and returns what is added to `p`."""
        raise NotImplementedError

    def _excluded(self) -> Self:
        """The rule for a tensor that `no_decay` matches."""
        return self._with(weight_decay=0.0)

    # What the rest of the suite asks of a rule.

    @property
    def _name(self) -> str:
        return next(name for name, kind in RULES.items() if kind._id == self._id)

    @classmethod
    def _settings(cls) -> dict[str, Mapping[str, Any]]:
        """Each setting's "default" and "check", and whether it is a "term", in argument order."""
        fields = sorted(dataclasses.fields(cls), key=lambda field: field.kw_only is True)
        return {field.name: field.metadata for field in fields if field.metadata}

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        return {name: about.default for name, about in cls._settings().items()}

    def _stored_slots(self, dtypes: Iterable[str]) -> list[str]:
        """The slots in a state for parameters of these dtypes: the formula's, and any carry."""
        found = (name for dtype in set(dtypes) for name in program_for(self, dtype).slots)
        return list(dict.fromkeys([*self._slots(), *found]))

    def _next_lr(self, count: int) -> float:
        """The lr of the update that follows `count` others."""
        return self.lr if self.schedule is None else self.lr * factor_at(self.schedule, count)

    def _with(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def _arguments(self) -> dict[str, Any]:
        """The fewest arguments that build this rule, but always with its lr."""
        implied = self._defaults() | dialect(self._name, self.like)
        arguments = {
            name: getattr(self, name)
            for name, value in implied.items()
            if name == "lr" or getattr(self, name) != value
        }
        return arguments if self.like is None else {**arguments, "like": self.like}

    @cached_property
    def _hypers(self) -> dict[str, float]:
        """The numbers that the formula reads at run time. They may change from step to step."""
        hypers = {}
        for name in self._settings():
            value = getattr(self, name)
            if isinstance(value, float):
                hypers[name] = value
            elif name == "betas":
                hypers["beta1"], hypers["beta2"] = value
            elif isinstance(value, Clip):
                hypers["clip_limit"] = kind_and_limit(value)[1]
        return hypers | _schedule.numbers(self.schedule)

    @cached_property
    def _absent(self) -> frozenset[str]:
        """The terms that are 0, and so no part of the formula."""
        settings = self._settings().items()
        return frozenset(n for n, about in settings if about.term and not getattr(self, n))

    @cached_property
    def _structure(self) -> tuple[Any, ...]:
        """All that decides the formula: equal for rules that differ only in their numbers."""
        numbers = {*self._hypers, "betas", "clip", "no_decay", "schedule"}
        switches = [getattr(self, name) for name in self._settings() if name not in numbers]
        clip = self.clip and kind_and_limit(self.clip)[0]
        schedule = self.schedule and _schedule.form(self.schedule)
        return (type(self), self._absent, clip, schedule, *switches)

    def _to_dict(self) -> dict[str, Any]:
        """The JSON form, as plain Python values."""
        data = dataclasses.asdict(self)
        if isinstance(self.slot_dtype, tuple):
            data["slot_dtype"] = dict(self.slot_dtype)
        return json.loads(json.dumps({"rule": self._name, "version": _JSON_VERSION, **data}))

    @classmethod
    def _from_dict(cls, data: Any) -> Self:
        if not isinstance(data, Mapping) or not isinstance(data.get("rule"), str):
            raise ValueError('a rule in JSON is an object with a name, such as {"rule": "Lion"}')
        given = dict(data)
        name, version = given.pop("rule"), given.pop("version", _JSON_VERSION)
        if type(version) is not int or version < 1:
            raise ValueError(f"the rule's version must be a whole number from 1, got {version!r}")
        if version > _JSON_VERSION:
            raise ValueError(
                f"the rule has version {version!r}, and this lion-suite reads {_JSON_VERSION}: "
                "upgrade lion-suite"
            )
        if name not in RULES:
            raise ValueError(f"unknown rule {name!r}; the known ones are {', '.join(RULES)}")
        kind = RULES[name]
        if not issubclass(kind, cls):
            raise ValueError(f"the JSON holds {name}, not {cls.__name__}")
        refuse_unknown(name, given, [*kind._settings(), "like"])
        return kind(**(kind._defaults() | given))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON readers disagree about which of two equal keys wins."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it has {key!r} twice")
        found[key] = value
    return found


def check_rule(rule: Any) -> Rule:
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be a rule of lion_core, such as Lion(lr=1e-4), got {rule!r}")
    return rule
