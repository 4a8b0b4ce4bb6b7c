"""Fitting a rule to a run that was recorded, and so was not designed to show anything."""

import numpy as np
import pytest

from lion_conformance._harness.vectors import streams
from lion_core import SGD, Adam, AdamW, Clip, Lamb, Lion, NoDecay
from lion_porting import fit

#: The matrices are too large to be looked at whole.
SHAPES = {"embedding": (300, 16), "weight": (16, 40), "bias": (40,)}
WARM_UP = [min(1, step / 4) for step in range(20)]


def record(rule, factors=None, tell_lr=True):
    stream = streams.random(
        "fit", steps=20, shapes=SHAPES, param_exponents=(-4, -2), grad_exponents=(-18, -2)
    )

    def steps():
        params, state = stream.params, rule.init(stream.params)
        for step, grads, _ in stream:
            lr = factors and rule.lr * factors[step - 1]
            params, state = rule.step(params, grads, state, lr)
            yield fit.Step(grads, params, lr if tell_lr else None)

    return fit.Run(stream.params, steps())


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("rule", "factors"),
    [
        (SGD(0.1, 0.9, lr_in_buffer=True), WARM_UP),
        (Lion(1e-3, weight_decay=0.1), None),
        (Lamb(0.01, weight_decay=0.1, trust_ratio="always"), WARM_UP),
        (AdamW(weight_decay=0.1, no_decay=NoDecay(max_rank=1), clip=Clip(global_norm=1)), WARM_UP),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_rule_of_a_float32_run(rule, factors):
    found = fit.fit([record(rule, factors)])
    assert (found.rule, found.explains) == (rule, True)


def test_a_schedule_that_was_not_recorded():
    found = fit.fit([record(Adam(0.01), WARM_UP, tell_lr=False)], varying_lr=True)
    assert (found.rule, found.explains) == (Adam(0.01), True)
    np.testing.assert_allclose(found.lrs, 0.01 * np.array(WARM_UP[: fit.STEPS]), rtol=1e-4)


def test_a_near_miss_is_not_explained():
    assert fit.explains(Adam(0.01), [record(Adam(0.01))])
    assert not fit.explains(Adam(0.01, bias_correction="lr"), [record(Adam(0.01))])
    assert not fit.explains(Adam(0.01001), [record(Adam(0.01))])


def test_tensors_without_gradients_are_left_out():
    run = record(SGD(0.1))
    steps = [step._replace(grads={**step.grads, "bias": None}) for step in run.steps]
    assert fit.fit([run._replace(steps=steps)]).rule == SGD(0.1)
    with pytest.raises(ValueError, match="nothing to fit"):
        fit.fit([run._replace(steps=[])])
