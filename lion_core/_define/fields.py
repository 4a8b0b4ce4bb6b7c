"""Reading a class's annotated fields as a rule's settings."""

import dataclasses
import inspect
from dataclasses import KW_ONLY, MISSING
from typing import Any, ClassVar, dataclass_transform, get_origin

from .._util.checks import DEFAULT, OneOf, non_negative
from .settings import Setting, hyperparameters, setting_for

#: What programs and kernels call their own inputs and outputs, so that no setting or slot may.
RESERVED = "param grad update carry step count index grad_norm clip_limit tl".split()  # noqa: SIM905

_WEIGHT_DECAY = Setting(0.0, non_negative, term=True)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Fields:
    """Makes each subclass a frozen dataclass whose arguments default to `DEFAULT`."""

    _declared: ClassVar[dict[str, Setting]] = {}
    weight_decay: float

    def __init_subclass__(cls, has_formula: bool = False) -> None:
        """A class with a formula gets `weight_decay` last, unless it has put it among its own."""
        bases = (vars(base).get("_declared", {}) for base in reversed(cls.__mro__))
        cls._declared = {name: about for declared in bases for name, about in declared.items()}
        hints = inspect.get_annotations(cls, eval_str=True)
        hints = {name: hint for name, hint in hints.items() if name not in ("slots", "dialects")}
        for name in cls._declared.keys() & vars(cls).keys() - hints.keys():  # A new default alone.
            about = cls._declared[name]
            cls._declared[name] = about._replace(default=about.check(name, vars(cls)[name]))
            setattr(cls, name, DEFAULT)
        for name, hint in hints.items():
            if name != "like" and not {KW_ONLY, ClassVar} & {hint, get_origin(hint)}:
                cls._declare(name, hint, vars(cls).get(name, DEFAULT))
        if has_formula and "weight_decay" not in cls._declared:
            hints["weight_decay"] = float
            cls._declare("weight_decay", float, vars(cls).get("weight_decay", 0.0), kw_only=True)

        cls.__annotations__ = hints
        made: Any = dataclasses.dataclass(frozen=True, repr=False)(cls)
        fields = sorted(dataclasses.fields(made), key=lambda field: field.kw_only is True)
        cls._declared = {f.name: cls._declared[f.name] for f in fields if f.name != "like"}

    @classmethod
    def _declare(cls, name: str, hint: Any, default: Any, kw_only: Any = MISSING) -> None:
        earlier = cls._declared.pop(name, _WEIGHT_DECAY if name == "weight_decay" else None)
        new = setting_for(name, hint, default, earlier)
        if earlier:
            taken = type(new.default) is not type(earlier.default)
        else:
            taken = name in (*RESERVED, "rule", "version")  # The last two are keys of its JSON.
            taken |= any(hasattr(base, name) for base in cls.__bases__)
        if taken or name.startswith(("_", "schedule_")):
            raise TypeError(f"{name!r} has another meaning in every rule: rename the setting")
        known = {key for k, x in cls._declared.items() for key in hyperparameters(k, x.default)}
        if twice := known & hyperparameters(name, new.default).keys():
            raise TypeError(f"two settings have a number called {min(twice)!r}: rename one")
        if name == "decay" and "decoupled" in new.choices and "cautious" not in new.choices:
            new = new._replace(check=OneOf((*new.choices, "cautious")))
        cls._declared[name] = new
        setattr(cls, name, dataclasses.field(default=DEFAULT, kw_only=kw_only))
