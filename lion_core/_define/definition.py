"""A rule as its class declares it, and its settings once they are resolved and checked."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from functools import cache, cached_property, wraps
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    Self,
)

import numpy as np

from .._clip import Clip, kind_and_limit
from .._compile import schedule as _schedule
from .._ir.shapes import MATRIX, VECTOR, Form, asked_of, current_form
from .._ir.symbol import WORK, Number, Symbol, TermSymbol, as_number
from .._no_decay import NoDecay, check_no_decay, exclusions, is_excluded
from .._schedule import Schedule
from .._util.checks import DEFAULT, record, refuse_unknown, slot_dtypes
from .._util.dtypes import HALF
from . import registry, scheduled
from .dialect import Dialect
from .fields import Fields
from .settings import NonNegative, Setting, numbers_in
from .slot import Slot, slot_shape

#: The settings that decide only how numbers are stored, and no formula.
STORAGE = ("slot_dtype", "kahan", "rounding")
#: A term that keeps its slot, and is 0 in every step, as subnormals are.
_IDLE = 5e-324


class Definition(Fields):
    """All of a rule that a program is made from. `Rule` adds the ways to use it."""

    _name: ClassVar[str]
    _id: ClassVar[int]
    #: Of the classes that `_swap` makes: its `method`.
    _swapping: ClassVar[str | None] = None
    dialects: ClassVar[Mapping[str, Dialect]] = {}

    lr: NonNegative = 1e-3
    _: KW_ONLY
    like: str | None = dataclasses.field(default=None, compare=False)
    maximize: bool = False
    decay: Literal["l2", "decoupled", "cautious"] = "decoupled"
    schedule: Annotated[Schedule | None, record(Schedule, 'Schedule("cosine", 1000)')] = None
    clip: Annotated[Clip | None, record(Clip, "Clip(global_norm=1.0)")] = None
    clip_eps: NonNegative = 0.0
    no_decay: Annotated[NoDecay | None, check_no_decay] = None
    slot_dtype: Annotated[Any, slot_dtypes] = None
    kahan: bool = True
    rounding: Literal["stochastic", "nearest"] = "stochastic"

    @property
    def slots(self) -> Mapping[str, Slot]:
        """What the rule keeps for each tensor: a dict, or a property if settings decide it."""
        return {}

    @property
    def shape(self) -> tuple[int, ...]:
        """Inside `slots` and `update`, the parameter's shape. Each shape is then compiled apart."""
        return current_form().shape

    @property
    def output_axis(self) -> int:
        """Likewise, where a kernel has its outputs: 0 in torch and NumPy, -1 in JAX and Keras."""
        return current_form().output_axis

    @property
    def machine_eps(self) -> float:
        """Inside `update`, the gap between 1 and the next number of the working precision."""
        return float(np.finfo(WORK.get()).eps)

    def update(self, p: Symbol, g: Symbol, s: Any) -> Number:
        """The formula: it assigns the new slots to `s`, and returns what is added to `p`.

        It runs once, on symbols. `self.lr` has the schedule applied, and `g` is already clipped. If
        it reads `self.weight_decay`, it applies the decay itself, and a parent's `update` that it
        calls sees a decay of 0.
        """
        raise NotImplementedError

    def evaluate(self, p: Symbol, s: Any) -> Symbol:
        """The weights to evaluate and ship, where those are not `p`. It only reads `s`.

        `s.step` counts the steps so far. Before the first, the weights stay as they are.
        """
        return p

    def invert_evaluate(self, p: Symbol, s: Any) -> Symbol:
        """The weights to train on from, if those to evaluate were edited or came without them."""
        return p

    def excluded_from_decay(self) -> Self:
        """The rule for a tensor that `no_decay` matches."""
        return self.replace(weight_decay=0.0)

    def replace(self, **changes: Any) -> Self:
        """A copy with other settings, as `dataclasses.replace` makes.

        A `Partition` gives a `weight_decay` to each of its parts.
        """
        return dataclasses.replace(self, **changes)

    def __init_subclass__(cls, name: str | None = None) -> None:
        added = {*vars(cls), *inspect.get_annotations(cls)}
        super().__init_subclass__(has_formula := cls.update is not Definition.update)
        if not has_formula:
            if name is not None:
                raise TypeError(f"{name} needs a method update(self, p, g, s)")
            return
        if "update" in vars(cls) or not hasattr(cls.update, "__wrapped__"):  # A mixin's, then.
            cls.update = _layer(cls.update)  # type: ignore[method-assign]
        if "__post_init__" in vars(cls) or not hasattr(cls.__post_init__, "__wrapped__"):
            cls.__post_init__ = scheduled.over_schedules(cls.__post_init__)  # type: ignore[method-assign,assignment]
        parent = cls.__mro__[1]
        changed = (x for x in added if not x.startswith("__") and hasattr(parent, x))
        if name is not None or any(changed) or cls._declared != getattr(parent, "_declared", None):
            cls._name = registry.origin(cls) if name is None else name
            registry.register(cls._name, cls)
            cls._id = registry.id_for(cls._name)

    def __post_init__(self) -> None:
        if not hasattr(self, "_id"):
            raise TypeError(
                f"choose one of the rules: {', '.join(registry.BUILT_IN)}; "
                "or write a subclass with a method update(self, p, g, s)"
            )
        preset = self._preset(self.like)
        for name, about in self._declared.items():
            value = getattr(self, name)
            if value is DEFAULT:
                value = preset.get(name, about.default)
            object.__setattr__(self, name, about.check(name, value))
        if isinstance(self.slot_dtype, tuple):
            slots = self._all_slots.items()
            full = [name for name, slot in slots if slot.axes is None and not slot.first_weights]
            refuse_unknown(f"slot_dtype: this {self._name}", dict(self.slot_dtype), full)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the settings alone, so that a later version can open it."""
        return {name: getattr(self, name) for name in ("like", *self._declared)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(self._defaults() | self._implied(state) | state)

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{k}={v!r}' for k, v in self._arguments().items())})"

    # What the rest of the suite asks of a rule.

    @classmethod
    def _settings(cls) -> dict[str, Setting]:
        """In the order of the arguments."""
        return cls._declared

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        return {name: about.default for name, about in cls._declared.items()}

    @classmethod
    def _implied(cls, saved: Mapping[str, Any]) -> dict[str, Any]:
        """What saved settings mean by leaving out one whose default has changed how rules step."""
        chosen = slot_dtypes("slot_dtype", saved.get("slot_dtype")) or ()
        dtypes = [chosen] if isinstance(chosen, str) else dict(chosen).values()
        matters = saved.get("kahan") is False or any(dtype in HALF for dtype in dtypes)
        return {"rounding": "nearest" if matters else "stochastic"}

    @classmethod
    def _preset(cls, like: Any) -> dict[str, Any]:
        """The settings of a dialect, and none for `like=None`."""
        if like is None:
            return {}
        if not isinstance(like, str) or like not in cls.dialects:
            known = ", ".join(map(repr, cls.dialects)) or "none"
            raise ValueError(
                f"{cls._name} has no dialect like={like!r}; the known ones are {known}"
            )
        settings = cls.dialects[like].settings
        refuse_unknown(f"like={like!r}: {cls._name}", settings, list(cls._declared))
        return {name: cls._declared[name].check(name, value) for name, value in settings.items()}

    def _slots_of(self, shape: Any) -> Mapping[str, Slot]:
        """Those of a parameter of that shape. Without one, `slots` has a large matrix's."""
        return asked_of(Form(tuple(shape)), lambda: self.slots)

    @property
    def _all_slots(self) -> dict[str, Slot]:
        return {**self._slots_of(MATRIX.shape), **self._slots_of(VECTOR.shape)}

    @cached_property
    def _shared(self) -> tuple[str, ...]:
        """The names of its shared slots."""
        return tuple(name for name, slot in self._all_slots.items() if slot.shared)

    @cached_property
    def _first_weights(self) -> tuple[str, ...]:
        """Likewise, of those that hold a tensor's first weights."""
        return tuple(name for name, slot in self._all_slots.items() if slot.first_weights)

    @property
    def _shared_keys(self) -> dict[str, str]:
        """For each of a tensor's rule, its key in a functional state, after any part's prefix."""
        parts = self._parts.items() or [("", self)]
        return {name: prefix + name for prefix, rule in parts for name in rule._shared}

    def _slot_shape(self, name: str, shape: Any, keepdims: bool = False) -> tuple[int, ...]:
        """For a parameter of that shape. The carry has all of its axes."""
        return slot_shape(self._slots_of(shape).get(name, Slot()).axes, shape, keepdims)

    def _for_model(self, shapes: Mapping[str, tuple[int, ...]]) -> Self:
        """A snapshot's recipe, in the names of this model's tensors. Any other rule as it is."""
        origin = self.no_decay and self.no_decay._origin
        return self.replace(no_decay=origin.no_decay(shapes)) if origin else self

    def _for_tensor(self, path: str | None, rank: int) -> Self:
        """The rule of one tensor, with `no_decay` applied. Its path is None if it has no name."""
        return self._undecayed if is_excluded(self.no_decay, path, rank) else self

    def _check_patterns(self, paths: Sequence[str | None], ranks: Sequence[int]) -> None:
        """Refuse a pattern that matches none of a model's tensors."""
        exclusions(self.no_decay, paths, ranks)

    def _alone(self) -> Any:
        """A tensor's rule, as it would be outside any partition."""
        return self

    @property
    def _selectors(self) -> Any:
        """All that `_for_tensor` chooses by. It is false if every tensor gets the same rule."""
        return self.no_decay

    @property
    def _parts(self) -> Mapping[str, Any]:
        """A partition's rules, by the prefix of their hyperparameters."""
        return {}

    @classmethod
    def _has_evaluate(cls) -> bool:
        return cls.evaluate is not Definition.evaluate

    @property
    def _evaluates(self) -> bool:
        """Whether the weights to evaluate are not those that it trains."""
        return any(rule._has_evaluate() for rule in self._parts.values() or [self])

    def _swap(self, method: str = "evaluate") -> Self:
        """The rule whose step sets each weight to what "evaluate" or "invert_evaluate" gives.

        "restore" takes the training weights as its gradient, and gives them back wherever the
        weights are still as "evaluate" left them. Only the new "param" is of use.
        """
        kind: Any = type(self)
        return _swapping(kind, method)(**self.__getstate__())

    @cached_property
    def _undecayed(self) -> Self:
        return self.excluded_from_decay()

    @cached_property
    def _has_int8(self) -> bool:
        by_slot = self.slot_dtype if isinstance(self.slot_dtype, tuple) else ()
        own = self.slot_dtype == "int8" or "int8" in dict(by_slot).values()
        return own or any(part._has_int8 for part in self._parts.values())

    @cached_property
    def _without_int8(self) -> Self:
        """With those slots in the working precision."""
        by_slot = self.slot_dtype if isinstance(self.slot_dtype, tuple) else ()
        return self.replace(slot_dtype=[pair for pair in by_slot if pair[1] != "int8"])

    def _next_lr(self, count: int) -> float:
        """The lr of the update that follows `count` others."""
        return self.lr * (_schedule.factor_at(self.schedule, count) if self.schedule else 1)

    def _arguments(self) -> dict[str, Any]:
        """The fewest arguments that build this rule, but always with its lr."""
        implied = self._defaults() | self._preset(self.like)
        arguments = {
            name: getattr(self, name)
            for name, value in implied.items()
            if name == "lr" or getattr(self, name) != value
        }
        return arguments if self.like is None else {**arguments, "like": self.like}

    @cached_property
    def _hypers(self) -> dict[str, float]:
        """The numbers that the formula reads at run time. They may change from step to step."""
        hypers: dict[str, float] = {}
        for name in self._declared:
            for key, x in numbers_in(name, getattr(self, name)).items():
                hypers |= _schedule.numbers(x, key) if isinstance(x, Schedule) else {key: x}
        if self.clip:
            hypers["clip_limit"] = kind_and_limit(self.clip)[1]
        return hypers | (_schedule.numbers(self.schedule) if self.schedule else {})

    @cached_property
    def _scheduled(self) -> dict[str, Any]:
        """The settings that hold a schedule in place of a number."""
        return scheduled.scheduled_settings({name: getattr(self, name) for name in self._declared})

    @property
    def _schedules(self) -> dict[str, Schedule]:
        """Those schedules, by the number that each stands for, such as "beta2"."""
        pairs = (pair for item in self._scheduled.items() for pair in numbers_in(*item).items())
        return {key: x for key, x in pairs if isinstance(x, Schedule)}

    @property
    def _has_schedule(self) -> bool:
        """Whether the lr or any other setting follows the count of updates."""
        return any(rule.schedule or rule._scheduled for rule in self._parts.values() or [self])

    def _at(self, count: int, work: str = "float32") -> Self:
        """With numbers for those settings: of the update that follows `count` others."""

        def number(schedule: Schedule) -> float:
            return float(str(np.dtype(work).type(_schedule.factor_at(schedule, count, work))))

        now = {name: scheduled.replaced(x, number) for name, x in self._scheduled.items()}
        idle = [name for name in now.keys() - {"weight_decay"} if self._declared[name].term]
        now |= {name: _IDLE for name in idle if not now[name]}
        return self.replace(**now) if now else self

    @cached_property
    def _absent(self) -> frozenset[str]:
        """The terms that are 0, and so no part of the formula."""
        settings = self._declared.items()
        return frozenset(name for name, about in settings if about.term and not getattr(self, name))

    @cached_property
    def _structure(self) -> tuple[Any, ...]:
        """All that decides the formula: equal for rules that differ only in their numbers."""
        values = {name: getattr(self, name) for name in self._declared}
        values["clip"] = self.clip and kind_and_limit(self.clip)[0]
        values["schedule"] = self.schedule and _schedule.form(self.schedule)
        del values["no_decay"]
        options = (frozenset(numbers_in(name, x)) or x for name, x in values.items())
        forms = ((name, _schedule.form(x)) for name, x in self._schedules.items())
        return (type(self), self._absent, *options, *forms)


@cache
def _swapping(kind: Any, method: str) -> Any:
    swapping: Any = type(kind.__name__, (kind,), {})  # It adds nothing, so it takes no name.
    swapping._swapping = method
    return swapping


def _layer(update: Callable[..., Number]) -> Callable[..., Number]:
    """An `update` that can be called without weight decay, where a subclass applies that."""

    @wraps(update)
    def layer(self: Any, *args: Any, **kwargs: Any) -> Number:
        own = vars(self)
        left, decay = own.get("_decaying_layers", 1), own["weight_decay"]
        own["_decaying_layers"] = left - 1
        own["weight_decay"] = decay if left > 0 else TermSymbol(as_number(0))
        try:
            return update(self, *args, **kwargs)
        finally:
            own.update(_decaying_layers=left, weight_decay=decay)

    return layer
