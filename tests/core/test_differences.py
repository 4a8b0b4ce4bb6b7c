"""`differences` names the settings that change what a rule computes, and no others."""

import numpy as np
import pytest

from lion_core import SGD, Adagrad, Adam, AdamW, Clip, Lamb, Lion, NoDecay, RMSprop, Schedule, Yogi
from lion_porting.differences import differences

ALIKE = [
    (Adam(), AdamW(weight_decay=0)),
    (Adam(weight_decay=0.01, decay="decoupled"), AdamW()),
    (Adam(like="torch"), Adam(like="optax")),
    (Adam(eps=0, eps_root=1e-3), Adam(eps=1e-3, eps_in_root=True)),
    (Adagrad(eps=0), Adagrad(eps=0, eps_in_root=False)),
    (SGD(0.01), SGD(float(np.float32(0.01)), like="keras")),
    (SGD(), SGD(dampening=0.5, nesterov=True)),
    (Lion(like="lion-pytorch"), Lion(cautious_decay=True, no_decay=["b"])),
    (Lamb(), Lamb(trust_ratio="always", slot_dtype="float32", kahan=False)),
    (Lamb(weight_decay=0.1), Lamb(weight_decay=0.1, trust_ratio="if_decayed")),
    (Lamb(trust_ratio="never"), Lamb(trust_ratio="if_decayed", ratio_guard="both")),
]
UNLIKE = [
    (Adam(), Yogi(), "rule", True),
    (Adam(), Adam(bias_correction="lr"), "bias_correction", True),
    (Adam(), Adam(betas=(0.9, 0.99)), "betas", False),
    (Adam(weight_decay=0.01), AdamW(), "decay", True),
    (Adam(), AdamW(), "weight_decay", False),
    (Adam(), Adam(slot_dtype="bfloat16"), "slot_dtype", False),
    (AdamW(), AdamW(no_decay=["b"]), "no_decay", False),
    (SGD(), SGD(momentum=0.9, nesterov=True), "momentum", True),
    (SGD(momentum=0.5), SGD(momentum=0.9), "momentum", False),
    (SGD(momentum=0.9), SGD(momentum=0.9, like="keras"), "lr_in_buffer", True),
    (SGD(), SGD(schedule=Schedule(warmup_steps=3)), "schedule", False),
    (SGD(clip=Clip(norm=1)), SGD(clip=Clip(norm=2)), "clip", False),
    (SGD(clip=Clip(norm=1)), SGD(clip=Clip(norm=1), clip_eps=0.1), "clip_eps", False),
    (RMSprop(), RMSprop(initial_accumulator_value=1), "initial_accumulator_value", False),
    (Lamb(), Lamb(trust_ratio="if_decayed"), "trust_ratio", True),
    (
        Lamb(no_decay=NoDecay(max_rank=1)),
        Lamb(no_decay=NoDecay(max_rank=1), trust_ratio="always"),
        "trust_ratio",
        True,
    ),
]


def travelled(rule):
    random = np.random.default_rng(0)
    start = params = {"w": random.normal(size=(3, 4)), "b": random.normal(size=4)}
    state = rule.init(params)
    for step in range(4):
        grads = {name: random.normal(size=x.shape) for name, x in params.items()}
        params, state = rule.step(params, grads, state, lr=rule.lr / (1 + step))
    return np.concatenate([(params[name] - start[name]).ravel() for name in params])


@pytest.mark.parametrize(("a", "b"), ALIKE)
def test_rules_that_take_the_same_steps_have_no_difference(a, b):
    assert differences(a, b) == differences(b, a) == ()
    np.testing.assert_allclose(travelled(a), travelled(b), atol=1e-6 * a.lr)


@pytest.mark.parametrize(("a", "b", "setting", "in_formula"), UNLIKE)
def test_the_one_setting_that_changes_the_steps_is_named(a, b, setting, in_formula):
    for pair in ((a, b), (b, a)):
        assert [(d.setting, d.in_formula) for d in differences(*pair)] == [(setting, in_formula)]
    assert not np.array_equal(travelled(a), travelled(b))


def test_kahan_matters_only_to_16_bits():
    assert [str(d) for d in differences(Lion(), Lion(kahan=False), "float16")] == [
        "kahan: True against False"
    ]


def test_a_subclass_of_adamw_has_its_own_settings():
    class Damped(AdamW, name="tests.DampedAdamW"):
        damping: float = 0.5

        def update(self, p, g, s):
            return self.damping * super().update(p, g, s)

    assert [x.setting for x in differences(Damped(), Damped(damping=0.25))] == ["damping"]
