"""A rule's errors on a sample, for many choices of its hyperparameters at once.

The formula is the rule's own program. Each step starts from the observed weights, so an error
does not feed on itself, and only the slots need a loop over the steps.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lion_core import Adagrad, Clip, Lion, Rule
from lion_core._backend import Program
from lion_core._backends.numpy_ops import NumpyOps
from lion_core._frontend import hyperparameters, kind_and_limit, program_for
from lion_core._no_decay import is_excluded

from .sample import Sample
from .scales import scale
from .stages import stages

#: By the names in `Rule._hypers`: a float, or an array with one value for each of a batch.
Hypers = Mapping[str, Any]

_LARGEST_ERROR = 1e30
#: One acts only if nearly all of a tensor disagrees, and the other only divides the weight decay.
_LION_HELD = {"caution_floor", "reference_lr"}


class _BatchOps(NumpyOps):
    """Plain float64 arithmetic on arrays whose last axis holds the elements of many tensors."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        if not condition.any():
            return b
        return a if condition.all() else np.where(condition, a, b)

    def mean_of(self, mean: Any, x: Any) -> Any:
        return self.reduce_sum(x) / self.reduce_sum(np.ones(len(self._sample.owner)))

    def exp_of(self, exp: Any, x: Any) -> Any:
        return np.exp(x)

    def log_of(self, log: Any, x: Any) -> Any:
        return np.log(x)

    def flush(self, x: Any, dtype: str, inclusive: bool) -> Any:
        return x

    def sign(self, x: Any, dtype: str) -> Any:
        return np.sign(x)

    def fold_bits(self, count: Any, start: Any, body: Callable[[Any, Any], Any]) -> Any:
        for place in reversed(range(int(count.max()).bit_length())):
            start = body(start, (count >> place) & 1 == 1)
        return start

    def reduce_sum(self, x: Any) -> Any:
        return self._sample.by_tensor(x)[..., self._sample.owner]

    def norm_of(self, norm: Any, *tensors: Any) -> Any:
        return np.sqrt(self.reduce_sum(sum(x * x for x in tensors)))


def full_program(rule: Rule) -> Program:
    """With every term that has a number, one program serves for all hyperparameters."""
    settings = rule._settings().items()
    terms = [name for name, about in settings if about.term and getattr(rule, name) is not None]
    return program_for(rule.replace(**dict.fromkeys(terms, 0.5)), "float64")


class Model:
    """The formula that a rule's options choose. Its hyperparameters are given with each call.

    Attributes:
        owners: The setting that each hyperparameter is part of.
        summed: The hyperparameters that only count in a sum with another. They are held at 0.
        free: Those to search for.
        scales: Where to look for each of those that has a scale.
        rates: Those that lie between 0 and 1.
    """

    def __init__(self, rule: Rule, sample: Sample) -> None:
        self.rule, self.sample = rule, sample
        self._program = program = full_program(rule)
        self._stages = stages(program)
        self.owners = {
            key: name
            for name in rule._settings()
            for key in hyperparameters(name, getattr(rule, name))
        } | {"clip_limit": "clip"}
        inside = "eps" if isinstance(rule, Adagrad) else "eps_root"
        self.summed = {inside} & rule._hypers.keys() if getattr(rule, "eps_in_root", 0) else set()
        held = self.summed | (_LION_HELD if isinstance(rule, Lion) else set())
        if sample.varying_lr or not np.isnan(sample.lrs).any():
            held.add("lr")
        read = (x for x in rule._hypers if program.reads(x) or x in program.initial.inputs)
        self.free = [name for name in read if name not in held]
        scaled = (name for name in self.free if name not in ("lr", "clip_limit"))
        settings = rule._settings()
        self.scales = {
            name: scale(self.owners[name], settings[self.owners[name]]) for name in scaled
        }
        self.rates = {name for name, about in self.scales.items() if about.rate}
        self._ops = _BatchOps(sample)
        excluded = [is_excluded(rule.no_decay, x.name, x.rank) for x in sample.tensors]
        self._decayed = ~np.array(excluded)[sample.owner] if any(excluded) else 1
        self._whole = np.array([tensor.whole for tensor in sample.tensors])[sample.owner]

    def rule_with(self, hypers: Hypers) -> Rule:
        """The rule that these options and hyperparameters make."""
        settings: dict[str, Any] = {}
        for name, value in hypers.items():
            owner, x = self.owners[name], float(value)
            settings[owner] = x if owner in (name, "clip") else (*settings.get(owner, ()), x)
        if self.rule.clip:
            settings["clip"] = Clip(**{kind_and_limit(self.rule.clip)[0]: settings["clip"]})
        if isinstance(self.rule, Lion):
            settings["reference_lr"] = None
        return self.rule.replace(**settings)

    def losses(self, hypers: Hypers) -> np.ndarray:
        """The root mean square of `errors`, for each of the batch."""
        return np.sqrt(np.mean(self.errors(hypers) ** 2, axis=(0, 2)))

    def errors(self, hypers: Hypers) -> np.ndarray:
        """As shares of each element's usual step, with large ones on a logarithmic scale."""
        sample = self.sample
        with np.errstate(all="ignore"):
            result = self._run(hypers)
            updates = result["update"]
            if sample.varying_lr:
                updates = updates * self.step_factors(updates)
            if self._stages.reduces and not self._whole.all():
                # A part of a tensor does not tell its norm, so allow it any common factor.
                factors = self._factors(updates, self._ops.reduce_sum)
                updates = updates * np.where(self._whole, 1, factors)
            errors = (updates - sample.updates) * sample.weights / self._excess(updates)
            if "first" in result:
                errors = _discount_near_ties(errors, result["first"], result["second"])
            return np.arcsinh(np.fmax(np.fmin(errors, _LARGEST_ERROR), -_LARGEST_ERROR))

    def _excess(self, updates: np.ndarray) -> np.ndarray:
        """About 1 for steps of the right size. It makes too small cost as much as too large."""
        usual = np.sqrt(np.einsum("sbe,sbe->be", updates, updates) / len(updates))
        return np.sqrt((usual + self.sample.noise) * self.sample.weights)

    def updates(self, hypers: Hypers) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self._run(hypers)["update"]

    def step_factors(self, updates: np.ndarray) -> np.ndarray:
        """The factor that brings each step's updates nearest to the observed ones."""
        return self._factors(updates, lambda x: x.sum(axis=-1, keepdims=True))

    def _factors(self, updates: np.ndarray, total: Callable[[Any], Any]) -> np.ndarray:
        ours, theirs = updates * self.sample.weights, self.sample.updates * self.sample.weights
        squares = total(ours * ours)
        return np.maximum(total(ours * theirs), 0) / np.where(squares > 0, squares, 1)

    def _run(self, hypers: Hypers) -> dict[str, np.ndarray]:
        sample, ops = self.sample, self._ops
        inputs: dict[str, Any] = {
            name: np.reshape(value, (1, -1, 1)) if np.ndim(value) else np.float64(value)
            for name, value in hypers.items()
        }
        if isinstance(self.rule, Lion):
            inputs["reference_lr"] = inputs["lr"]
        inputs["weight_decay"] = inputs["weight_decay"] * self._decayed
        if not np.isnan(sample.lrs).all():
            inputs["lr"] = np.where(np.isnan(sample.lrs), inputs["lr"], sample.lrs)
        start = self._program.initial(ops, inputs)
        count = np.arange(len(sample.grads), dtype=np.int32).reshape(-1, 1, 1)
        inputs |= {
            "count": count,
            "param": sample.params,
            "grad": sample.grads,
            "_tensor_norm": sample.tensor_norms,
            "grad_norm": sample.global_norms,
            "_unused": None,
        }
        common = self._stages.common(ops, inputs)
        batch = max(np.size(value) for value in hypers.values())
        slots = self._slots(common, start, batch)
        result = self._stages.update(ops, {"_unused": None, **common, **slots})
        shape = len(count), batch, len(sample.owner)
        return {name: np.broadcast_to(value, shape) for name, value in result.items()}

    def _slots(self, common: dict[str, Any], slots: dict[str, Any], batch: int) -> dict[str, Any]:
        """Each slot before every step, and after it."""
        steps, _, size = self.sample.grads.shape
        history = {name: np.empty((steps + 1, batch, size)) for name in slots}
        read: dict[str, Any] = {name: common.get(name) for name in self._stages.slots.inputs}
        by_step = [name for name, x in read.items() if np.shape(x)[:-2] > (1,)]
        for at in range(steps + 1):
            for name, value in slots.items():
                history[name][at] = value
            if at < steps:
                now = {name: read[name][at] for name in by_step}
                slots = self._stages.slots(self._ops, {**read, **now, **slots})
        before = {name: values[:-1] for name, values in history.items()}
        return before | {f"new {name}": values[1:] for name, values in history.items()}


def _discount_near_ties(errors: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Weigh a sign's error by how far its two terms are from cancelling.

    That forgives a flip that rounding explains, and gives a slope to what was a staircase.
    """
    size = np.abs(first) + np.abs(second)
    return errors * np.where(size > 0, np.abs(first + second) / size, 1)
