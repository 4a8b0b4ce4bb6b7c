"""Formulas that nobody wrote: random ones, with every kind of slot, are identical everywhere."""

import operator
import os
import random

import numpy as np
import pytest

from lion_conformance._harness.modes import MODES
from lion_conformance._harness.vectors import inputs, streams
from lion_conformance._harness.vectors.making import record
from lion_core import extend as ex

UNARY = [
    operator.neg,
    ex.abs,
    ex.sign,
    lambda x: ex.sqrt(abs(x)),
    lambda x: ex.exp(-abs(x)),
    lambda x: ex.log(1 + x * x),
    lambda x: abs(x) ** 0.3,
    lambda x: x**3,
    lambda x: x * 1e-20,
]
BINARY = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.truediv,
    ex.minimum,
    ex.maximum,
    lambda a, b: a * b + a,
    lambda a, b: a / ex.sqrt(1 + b * b),
    lambda a, b: ex.where((a > b) | (a == 0), a, b),
    lambda a, b: ((a >= 0) & ~(b < 0)) * a,
]
REDUCTIONS = [ex.norm, ex.rms, ex.mean, lambda x: ex.mean(x > 0), ex.sum, ex.max]
TOTALS = [ex.sum, ex.max, ex.norm]


class Random(ex.Rule, name="tests.Random"):
    lr: float = 0.1
    beta: float = 0.7
    seed: int = 0
    has_rows: bool = True

    @property
    def slots(self):
        return {
            "a": ex.Slot(),
            "b": ex.Slot(0.5),
            "one": ex.Slot(2.0, axes=()),
            "rows": ex.Slot(1.5, axes=(0,) if self.has_rows else ()),
            "all": ex.Slot(0.25, shared=True),
        }

    def update(self, p, g, s):
        choose = random.Random(self.seed).choice

        def combined(tensors, scalars):
            return choose(BINARY)(choose(UNARY)(choose(tensors)), choose(tensors + scalars))

        shared = [s.all, self.beta, s.step, self.beta**s.step, 1 - self.beta**s.step]
        plain = [p, g, s.a, s.b, ex.where(s.step == 1, 0.5, g)]
        scalars, tensors = [*shared, s.one], [*plain, g * s.rows]
        for at in range(4):
            if at == 1 or choose([False, False, True]):  # Beside axes, a term must be elementwise.
                term = combined(plain, shared) if self.has_rows else combined(tensors, scalars)
                shared.append(choose(TOTALS)(term, over="model"))
                scalars.append(shared[-1])
            tensors.append(combined(tensors, scalars))
            if choose([False, False, True]):
                scalars.append(choose(REDUCTIONS)(choose(tensors)))
        s.all = choose(BINARY)(shared[-1], choose(shared))
        s.a, s.b = choose(tensors), choose(tensors + scalars)
        s.one = choose(BINARY)(choose(scalars), choose(scalars))
        s.rows = choose(BINARY)(s.rows, choose(scalars))
        return -self.lr * choose(BINARY)(tensors[-1], choose([s.a, s.b, s.one, s.rows, s.all]))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(int(os.environ.get("LION_SUITE_RANDOM_RULES", 3))))
def test_a_random_rule_is_identical_everywhere(seed):
    dtype = ("float32", "bfloat16", "float64", "complex64", "float16")[seed % 5]
    exponents = (-126, 20) if seed % 2 and dtype != "float16" else (-8, 1)
    stream = streams.random(str(seed), steps=3, dtype=dtype, grad_exponents=exponents)
    stream = inputs.non_finite(str(seed)) if seed % 7 == 6 else stream
    vector = record(
        Random(seed=seed, has_rows=seed % 3 == 0 and dtype != "complex64"), "random", "", stream
    )
    ends = vector.expected[stream.steps]
    if not any(np.isfinite(ends["param", name].astype(complex)).any() for name in stream.params):
        pytest.skip("this formula gives only NaN and infinities, which show little")
    chosen = ("torch/foreach", "torch/fused", "tensorflow/xla", "tensorflow/functional", "jax/jit")
    outcomes = {label: MODES[label].run(vector) for label in chosen}
    assert {k: str(x) for k, x in outcomes.items() if x.status != "identical"} == {}
