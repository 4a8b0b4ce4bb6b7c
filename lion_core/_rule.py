"""A rule's public face: the NumPy reference, JSON, and its graph."""

import dataclasses
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

from . import _reference, _schedule
from ._compile.tracing import program_for
from ._define import registry, scheduled
from ._define.definition import Definition
from ._ir.shapes import Form
from ._reference import State
from ._util import strict_json
from ._util.checks import refuse_unknown
from ._util.dtypes import check_parameter, name_of

_JSON_VERSION = 1


class Rule(Definition):
    """An optimizer's formula and all its settings: frozen, validated and comparable.

    Build a `Lion`, an `AdamW` or another of ours, or write a subclass: see `lion_core.extend`.

    A setting comes from the explicit argument, then from the dialect, then from the rule's default.
    Any float may be a `Schedule`. Every rule takes these, beside its own:

    Args:
        like: A library whose formula and defaults to follow, such as "optax". After that it is
            only a label: rules compare by their settings.
        weight_decay: 0 unless the rule has another default.
        maximize: Ascend the gradient.
        decay: "l2" adds `weight_decay * p` to the gradient. "decoupled" adds it to the direction,
            unless `update` reads `weight_decay` and so does that in its own way. "cautious" is
            "decoupled", but spares each weight that the step without decay moves away from 0
            (Chen et al., "Cautious Weight Decay", arXiv:2510.12402).
        schedule: A `Schedule`, whose factor multiplies the learning rate.
        clip: A `Clip`, which limits the gradients.
        clip_eps: Added to a norm before clipping divides by it.
        no_decay: A `NoDecay`, or name patterns, for the tensors that get no weight decay.
        slot_dtype: The dtype in which slots are stored: one for all, or a dict by slot. By default
            float32, or float64 for float64 parameters. Complex slots keep their parameter's dtype.
            "int8" takes a byte an element, in tensors of 256 elements or more.
        kahan: Carry the rounding error of 16-bit parameters over to the next step.
        rounding: For all else that is stored in 16 bits, weight or slot. "stochastic" is right on
            average, and is the same in every run and framework. "nearest" loses small changes, as
            other libraries do.
    """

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

    def eval_params(self, state: State, params: Any) -> Any:
        """The weights to evaluate and ship, in NumPy. Without `evaluate` they are the `params`."""
        return _reference.eval_params(self, state, params)

    def graph(self, dtype: Any = "float32", shape: Sequence[int] | None = None) -> str:
        """The primitives that a step of such a parameter consists of, pass by pass, as text."""
        check_parameter("p", name_of(dtype))
        form = None if shape is None else Form(tuple(shape))
        return str(program_for(self, name_of(dtype), form=form))

    def to_json(self) -> str:
        """The rule's name and every resolved setting."""
        return json.dumps(self._to_saved(), sort_keys=True)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The rule that `to_json` wrote.

        A missing setting takes the rule's own default, with a warning if its `like` has another.
        """
        text = text.removeprefix("\ufeff") if isinstance(text, str) else text
        data = strict_json.loads(text, "the rule")
        rule = cls._from_dict(data)._migrated(data)
        preset = rule._preset(rule.like)
        if left_out := [n for n in preset if n not in data and getattr(rule, n) != preset[n]]:
            warnings.warn(
                f"in JSON, like={rule.like!r} is only a label, so we use our own default for "
                f"{', '.join(left_out)}. {rule._name}(like={rule.like!r}).to_json() has them all.",
                stacklevel=2,
            )
        return rule

    def _to_saved(self) -> dict[str, Any]:
        """A rule that uses no newer setting is written as it was before there was one."""
        data, settings = self._to_dict(), self._settings().items()
        implied = self._defaults() | self._implied(data)
        newer = ["rounding", *(name for name, about in settings if about.added)]
        idle = {name for name in newer if getattr(self, name) == implied[name]}
        return {name: value for name, value in data.items() if name not in idle}

    def _migrated(self, saved: Mapping[str, Any]) -> Self:
        """The rule that was read from these settings, as the call that made it gives it today."""
        return self

    def _to_dict(self) -> dict[str, Any]:
        """The JSON form, as plain Python values."""
        data = dataclasses.asdict(self) | scheduled.plain(self._scheduled)
        data["schedule"] = self.schedule and _schedule.to_dict(self.schedule)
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
            raise registry.Unknown(
                f"the rule has version {version!r}, and this lion-suite reads {_JSON_VERSION}: "
                "upgrade lion-suite"
            )
        kind = registry.named(name)
        if not issubclass(kind, cls):
            raise ValueError(f"the JSON holds {name}, not {cls.__name__}")
        try:
            refuse_unknown(name, given, [*kind._settings(), "like"])
        except ValueError as error:  # A later version of the rule may have it.
            raise registry.Unknown(str(error)) from None
        return kind(**(kind._defaults() | kind._implied(given) | given))


def check_rule(rule: Any) -> Rule:
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be a rule of lion_core, such as Lion(lr=1e-4), got {rule!r}")
    for each in rule._parts.values() or [rule]:
        program_for(each, "float32")  # A mistake in a formula shows now, not in the first step.
        if each._evaluates:
            program_for(each._swap("restore"), "float32")
    return rule
