"""The reference with one rule of the spec misread. Each is a driver, as `judge` takes one."""

import re
from dataclasses import replace
from unittest import mock

import numpy as np

from lion_conformance._common.drivers.reference import Function, Reference
from lion_core import NoDecay, _reference
from lion_core._backends.numpy_ops import NumpyOps


class Flushing(NumpyOps):
    """Flushes wrongly in one dtype, after one operation.

    The operation "load" is the reading of a tensor, and "setting" that of a hyperparameter. The
    fault is "never", "at tiny" for the other side of the threshold, or "raw" for one flush more.
    """

    def __init__(self, operation, dtype, fault):
        self.wrong, self.fault, self.made = (operation, dtype), fault, {}
        for name in ("add", "subtract", "multiply", "divide", "sqrt", "cast"):
            setattr(self, name, self.noting(name, getattr(self, name)))

    def noting(self, name, operation):
        def noted(*operands):
            result = operation(*operands)
            if self.fault == "raw" and (name, result.dtype.name) == self.wrong:
                result = NumpyOps.flush(self, result, result.dtype.name, True)
            self.made[id(result)] = name, result
            return result

        return noted

    def call(self, function, values):
        self.made = {}
        return super().call(function, values)

    def flush(self, x, dtype, inclusive):
        operation, _ = self.made.get(id(x), ("load" if np.ndim(x) else "setting", x))
        if (operation, dtype) != self.wrong or self.fault == "raw":
            return super().flush(x, dtype, inclusive)
        return x if self.fault == "never" else super().flush(x, dtype, not inclusive)


def flushing(*fault):
    class Driver(Reference):
        def step(self, grads, lr):
            with mock.patch.object(_reference, "NUMPY", Flushing(*fault)):
                super().step(grads, lr)

    return Driver


def patterns(template):
    def start(rule, params):
        names = [template.format(name) for name in rule.no_decay.names]
        found = [name for name in params if any(re.search(x, name) for x in names)]
        exact = [f"^{re.escape(name)}$" for name in found]
        return Reference(rule.replace(no_decay=NoDecay(exact) if exact else None), params)

    return start


def as_reals(rank):
    """Complex tensors step as the reals that they are stored as, with `max_rank` raised."""

    def start(rule, params):
        if rule.no_decay:
            rule = rule.replace(
                no_decay=replace(rule.no_decay, max_rank=rule.no_decay.max_rank + rank)
            )

        def step(params, grads, state, lr=None):
            pairs = [
                {n: np.stack([x.real, x.imag], -1) for n, x in xs.items()} for xs in (params, grads)
            ]
            after, state = rule.step(*pairs, state or rule.init(pairs[0]), lr)
            return {n: x.view(params[n].dtype)[..., 0] for n, x in after.items()}, state

        return Function(step, params)

    return start


def squared_decay(scheduled):
    """The decay's second factor of lr is the schedule's, or else the one from before it."""

    def start(rule, params):
        def step(params, grads, state, lr=None):
            state, live = state or rule.init(params), rule.lr if lr is None else lr
            now = rule.replace(lr=live)._next_lr(state.count)
            decay = rule.weight_decay * (now if scheduled else live) / rule.reference_lr
            plain = rule.replace(
                schedule=None, decay_scale="lr", reference_lr=None, weight_decay=decay
            )
            return plain.step(params, grads, state, now)

        return Function(step, params)

    return start
