"""Running a rule's `update` once, on symbols, and explaining what goes wrong at the user's line."""

import inspect
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from .._define.definition import Definition
from .._define.fields import RESERVED
from .._define.settings import numbers_in
from .._define.slot import Slot
from .._ir import model
from .._ir.shapes import FORM, ShapeNeeded
from .._ir.symbol import Count, Symbol, TermSymbol, as_number
from .._ir.value import Value

_FUNCTIONS = (
    "ex.sqrt, sign, abs, where, minimum, maximum, clip, sum, max, norm, rms, mean, exp and log"
)


class Slots:
    """The `s` of `update`: `s.NAME` reads and writes a slot, and `s.step` counts from 1.

    `s.carry` is the part of a 16-bit weight that has yet to show in `p`, and is 0 without `kahan`.
    """

    def __init__(self, values: dict[str, Value], step: Value) -> None:
        vars(self).update(_values=values, step=Count(step))

    def __getattr__(self, name: str) -> Symbol:
        return Symbol(self._values[self._known(name)])  # type: ignore[index]

    def __setattr__(self, name: str, value: Symbol | float) -> None:
        if name == "step":
            raise AttributeError("s.step cannot be assigned")
        vars(self)["_values"][self._known(name)] = as_number(value)

    def _known(self, name: str) -> str:
        if name not in (values := vars(self)["_values"]):
            own = ", ".join(x for x in values if x != "carry")
            raise AttributeError(
                f"there is no slot {name!r}; the rule has {own or 'none'}. "
                f'Declare it in the class: slots = {{"{name}": ex.Slot()}}'
            )
        return name


class _Outside:
    """A setting that acts around `update`. Rules that differ in it share their formula."""

    def _refuse(self, *args: Any) -> NoReturn:
        raise TypeError("update cannot look at like, schedule, clip or no_decay: add a setting")

    __bool__ = __eq__ = __getattr__ = _refuse


def layers(rule: Definition) -> int:
    """How many of its classes have an `update`."""
    return sum("update" in vars(kind) for kind in type(rule).__mro__) - 1  # Not `Definition`.


def symbolic(rule: Definition, hypers: Mapping[str, Value], depth: int = 1) -> Any:
    """A copy of the rule whose floats are these symbols.

    Only `depth` nested calls of `update` see the weight decay. For the rest it is 0.
    """
    copy = object.__new__(type(rule))
    vars(copy)["_decaying_layers"] = depth
    for name, about in rule._settings().items():
        value, kind = getattr(rule, name), TermSymbol if about.term else Symbol
        if symbols := [kind(hypers[key]) for key in numbers_in(name, value)]:
            value = tuple(symbols) if isinstance(value, tuple) else symbols[0]
        vars(copy)[name] = value
    vars(copy).update(dict.fromkeys(("like", "schedule", "clip", "no_decay"), _Outside()))
    return copy


def declared_slots(rule: Definition, formula: Any) -> dict[str, tuple[Slot, Value]]:
    """Each slot of the `symbolic` rule, with its initial value."""
    with _explained(rule):
        slots = formula.slots
        if not isinstance(slots, Mapping) or not all(isinstance(x, Slot) for x in slots.values()):
            raise TypeError(f'slots must be a dict such as {{"m": ex.Slot()}}, got {slots!r}')
        for name in slots:
            if not str(name).isidentifier() or name[0] == "_" or name in (*RESERVED, *rule._hypers):
                raise TypeError(f"a slot cannot be called {name!r}: choose another name")
            if (twin := slots[name].twin) is not None and twin not in slots:
                raise TypeError(f"the twin of the slot {name!r}, {twin!r}, is no slot")
        return {name: (slot, as_number(slot.initial)) for name, slot in slots.items()}


def evaluate(
    rule: Definition, formula: Any, p: Value, g: Value, slots: Mapping[str, Value], step: Value
) -> dict[str, Value]:
    """The new slots, the "update", and the term of each total over the model."""
    values = dict(slots)
    with _explained(rule), model.collected(f"_total{rule._id}") as terms:
        result = formula.update(Symbol(p), Symbol(g), Slots(values, step))
        if not isinstance(result, Symbol | float | int):
            raise TypeError(f"update must return what is added to p, but it returned {result!r}")
        return {**values, "update": as_number(result), **terms}


def weights(
    rule: Definition, formula: Any, method: str, p: Value, slots: Mapping[str, Value], step: Value
) -> Value:
    """What "evaluate" or its inverse gives."""
    values = dict(slots)
    with _explained(rule):
        result = getattr(formula, method)(Symbol(p), Slots(values, step))
        if not isinstance(result, Symbol):
            raise TypeError(f"{method} must return the weights, but it returned {result!r}")
        if changed := [name for name in slots if values[name] is not slots[name]]:
            raise TypeError(f"{method} cannot assign s.{changed[0]}: only update changes a slot")
    return as_number(result)


def mistake(rule: Definition, message: str) -> TypeError:
    """An error in the formula as a whole."""
    code = _code(rule)
    return TypeError(
        f'in {rule._name}: {message}\n  File "{code.co_filename}", line {code.co_firstlineno}'
    )


def _code(rule: Definition) -> Any:
    return inspect.unwrap(type(rule).evaluate if rule._swapping else type(rule).update).__code__


@contextmanager
def _explained(rule: Definition) -> Iterator[None]:
    """Frameworks trim tracebacks, so the message itself holds the line."""
    try:
        yield
    except ShapeNeeded:
        raise
    except Exception as error:
        if isinstance(error, ValueError) and (form := FORM.get()):  # It refuses this shape.
            tensor = repr(form.path) if form.path else "a tensor"
            raise ValueError(
                f"{rule._name} cannot update {tensor}, of shape {form.shape}: {error}"
            ) from error
        message = str(error) if isinstance(error, TypeError) else f"{type(error).__name__}: {error}"
        if "'Slots' object" in message:
            message += ". A slot is an attribute, such as s.m"
        elif Symbol.__name__ in message or Count.__name__ in message:
            message += f". Inside update, use Python's operators and {_FUNCTIONS}"
        file = _code(rule).co_filename
        own = [x for x in traceback.extract_tb(error.__traceback__) if x.filename == file]
        if not own:
            raise mistake(rule, message) from error
        place = f'File "{file}", line {own[-1].lineno}\n    {own[-1].line}'
        raise TypeError(f"in {rule._name}: {message}\n  {place}".rstrip()) from error
