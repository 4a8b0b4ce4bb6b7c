"""A rule's errors on a sample, for many choices of its numbers at once.

The formula is the rule's own program. Each step starts from the observed weights, so an error
does not feed on itself, and only the slots need a loop over the steps.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from lion_core import Clip, Lion, Rule
from lion_core._clip import kind_and_limit
from lion_core._graph import Function, Level, Node, ordered
from lion_core._no_decay import is_excluded
from lion_core._numpy_ops import NumpyOps
from lion_core._program import Program, program_for

from .sample import Sample

#: By the names in `Rule._hypers`: a float, or an array with one value for each of a batch.
Numbers = Mapping[str, Any]

_LARGEST_ERROR = 1e30


class _BatchOps(NumpyOps):
    """Plain float64 arithmetic on arrays whose last axis holds the elements of many tensors."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        if np.ndim(condition) == 0:
            return a if condition else b
        return np.where(condition, a, b)

    def flush(self, x: Any, dtype: str, inclusive: bool) -> Any:
        return x

    def sign(self, x: Any, dtype: str) -> Any:
        return np.sign(x)

    def fold_bits(self, count: Any, start: Any, body: Callable[[Any, Any], Any]) -> Any:
        for place in reversed(range(int(count.max()).bit_length())):
            start = body(start, (count >> place) & 1 == 1)
        return start

    def total(self, x: Any) -> Any:
        return self._sample.by_tensor(x)[..., self._sample.owner]

    def norm_of(self, norm: Any, *tensors: Any) -> Any:
        return np.sqrt(self.total(sum(x * x for x in tensors)))


class _Functions(NamedTuple):
    """A program, cut into the new slots and the "update" with the two terms under Lion's sign."""

    slots: Function
    update: Function
    reduces: bool


@cache
def _functions(program: Program, signed: bool) -> _Functions:
    given = dict(program._scalars)
    nodes = ordered(program.outputs.values(), guarded=True)
    for norm in (node for node in nodes if node.op == "norm_of"):
        exact, tensor = norm.args
        if _inputs(tensor) == {"grad"}:
            given[norm] = "tensor_norm"
        given[exact] = "unused"  # The order-free sum is slow, and `norm_of` has no need of it.

    outputs = {"update": program.outputs["update"]}
    if signed:
        argument = next(node for node in nodes if node.op == "sign").args[0]
        outputs["first"], outputs["second"] = argument.args[0].args  # Behind the sum's flush.
    update = Function.cut(outputs, given, guarded=True)
    slots = Function.cut({name: program.outputs[name] for name in program.slots}, given, True)
    return _Functions(slots, update, any(x.op in ("total", "norm_of") for x in update.code))


def _inputs(node: Node) -> set[str]:
    return {x.attrs[0] for x in ordered([node]) if x.op == "input" and x.level == Level.ELEMENT}


class Model:
    """The formula that a rule's switches choose. Its numbers are given with each call."""

    def __init__(self, rule: Rule, sample: Sample) -> None:
        self.rule, self.sample = rule, sample
        # With every term in the formula, one program serves for all numbers.
        terms = [name for name, about in rule._settings().items() if about["term"]]
        self._program = program_for(rule._with(**dict.fromkeys(terms, 0.5)), "float64")
        self._functions = _functions(self._program, isinstance(rule, Lion))
        self._ops = _BatchOps(sample)
        excluded = [is_excluded(rule.no_decay, x.name, x.rank) for x in sample.tensors]
        self._decayed = ~np.array(excluded)[sample.owner] if any(excluded) else 1
        self._whole = np.array([tensor.whole for tensor in sample.tensors])[sample.owner]

    def with_numbers(self, numbers: Numbers) -> Rule:
        """The rule that these switches and numbers make."""
        settings: dict[str, Any] = {name: float(value) for name, value in numbers.items()}
        if "beta1" in settings:
            settings["betas"] = settings.pop("beta1"), settings.pop("beta2")
        limit = settings.pop("clip_limit", None)
        if self.rule.clip:
            settings["clip"] = Clip(**{kind_and_limit(self.rule.clip)[0]: limit})
        if isinstance(self.rule, Lion):
            settings["reference_lr"] = None
        return self.rule._with(**settings)

    def losses(self, numbers: Numbers) -> np.ndarray:
        """The root mean square of `errors`, for each of the batch."""
        return np.sqrt(np.mean(self.errors(numbers) ** 2, axis=(0, 2)))

    def errors(self, numbers: Numbers) -> np.ndarray:
        """As shares of each element's usual step, with large ones on a logarithmic scale."""
        sample = self.sample
        with np.errstate(all="ignore"):
            result = self._run(numbers)
            updates = result["update"]
            if sample.varying_lr:
                updates = updates * self.step_factors(updates)
            if self._functions.reduces and not self._whole.all():
                # A part of a tensor does not tell its norm, so allow it any common factor.
                factors = self._factors(updates, self._ops.total)
                updates = updates * np.where(self._whole, 1, factors)
            errors = (updates - sample.updates) * sample.weights
            if "first" in result:
                errors = _discount_near_ties(errors, result["first"], result["second"])
            return np.arcsinh(np.fmax(np.fmin(errors, _LARGEST_ERROR), -_LARGEST_ERROR))

    def updates(self, numbers: Numbers) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self._run(numbers)["update"]

    def step_factors(self, updates: np.ndarray) -> np.ndarray:
        """The factor that brings each step's updates nearest to the observed ones."""
        return self._factors(updates, lambda x: x.sum(axis=-1, keepdims=True))

    def _factors(self, updates: np.ndarray, total: Callable[[Any], Any]) -> np.ndarray:
        ours, theirs = updates * self.sample.weights, self.sample.updates * self.sample.weights
        squares = total(ours * ours)
        return np.maximum(total(ours * theirs), 0) / np.where(squares > 0, squares, 1)

    def _run(self, numbers: Numbers) -> dict[str, np.ndarray]:
        sample, ops = self.sample, self._ops
        hypers = {
            name: np.reshape(value, (1, -1, 1)) if np.ndim(value) else np.float64(value)
            for name, value in numbers.items()
        }
        hypers["reference_lr"] = hypers["lr"]  # Only its ratio to the weight decay matters.
        hypers["weight_decay"] = hypers["weight_decay"] * self._decayed
        if not np.isnan(sample.lrs).all():
            hypers["lr"] = np.where(np.isnan(sample.lrs), hypers["lr"], sample.lrs)
        count = np.arange(len(sample.grads), dtype=np.int32).reshape(-1, 1, 1)
        inputs = {
            **self._program.scalars(ops, {**hypers, "count": count, "index": count}),
            "param": sample.params,
            "grad": sample.grads,
            "tensor_norm": sample.tensor_norms,
            "grad_norm": sample.global_norms,
            "unused": None,
        }
        batch = max(np.size(value) for value in numbers.values())
        slots = self._slots(inputs, self._program.initial(ops, hypers), batch)
        return self._functions.update(ops, {**inputs, **slots})

    def _slots(self, inputs: dict[str, Any], slots: dict[str, Any], batch: int) -> dict[str, Any]:
        """Each slot before every step."""
        steps, _, size = self.sample.grads.shape
        history = {name: np.empty((steps, batch, size)) for name in slots}
        read = {name: inputs[name] for name in self._functions.slots.inputs if name in inputs}
        by_step = [name for name, x in read.items() if np.ndim(x) and len(x) > 1]
        for at in range(steps):
            for name, value in slots.items():
                history[name][at] = value
            now = {name: read[name][at] for name in by_step}
            slots = self._functions.slots(self._ops, {**read, **now, **slots})
        return history


def _discount_near_ties(errors: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Weigh a sign's error by how far its two terms are from cancelling.

    That forgives a flip that rounding explains, and gives a slope to what was a staircase.
    """
    size = np.abs(first) + np.abs(second)
    return errors * np.where(size > 0, np.abs(first + second) / size, 1)
