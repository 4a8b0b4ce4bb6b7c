"""Building a rule: defaults, resolution, validation, and equality."""

import copy
import dataclasses
import math
import pickle
import subprocess
import sys
from collections import UserList

import numpy as np
import pytest
from ml_dtypes import bfloat16

import lion_core
from lion_core import SGD, Adam, AdamW, Clip, Lamb, Lion, NoDecay, RMSprop, Rule, Schedule
from lion_core._util.checks import DEFAULT, OneOf
from tests.support.rules import BUILT_IN

from .helpers import EVERY_RULE

SETTINGS = [(kind, name) for kind in BUILT_IN.values() for name in kind._settings()]
NUMBERS = [
    (kind, name)
    for kind, name in SETTINGS
    if isinstance(getattr(kind(), name), float) and name not in ("beta2_decay", "d")
]
RECIPE = Lamb(
    like="timm",
    schedule=Schedule("piecewise", boundaries=[3], factors=[0.1]),
    no_decay=NoDecay(["bias"], max_rank=1),
    slot_dtype={"exp_avg": "bfloat16"},
)


def test_the_ids_are_fixed_and_every_rule_is_public():
    ids = {"Lion": 1, "Lamb": 2, "SGD": 3, "Yogi": 4, "Adagrad": 5, "Adam": 6, "AdamW": 7}
    assert (ids | {"RMSprop": 8}).items() <= {n: k._id for n, k in BUILT_IN.items()}.items()
    assert len({kind._id for kind in BUILT_IN.values()}) == len(BUILT_IN)
    assert set(BUILT_IN) <= set(lion_core.__all__)


def test_the_core_imports_no_framework():
    code = "import sys, lion_core; lion_core.Lion().init(1.0); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "tensorflow", "keras", "jax", "optax", "llvmlite"} & set(modules)


def test_an_explicit_argument_beats_the_dialect_which_beats_our_default():
    assert AdamW().weight_decay == 1e-2
    assert AdamW(like="keras").weight_decay == 4e-3
    assert AdamW(like="keras", weight_decay=DEFAULT).weight_decay == 4e-3
    assert AdamW(like="keras", weight_decay=1e-2).weight_decay == 1e-2
    assert AdamW(like="keras", weight_decay=0).weight_decay == 0
    assert AdamW(like="keras").betas == (0.9, 0.999)
    assert Lamb(like="timm", clip=None).clip is None


@pytest.mark.parametrize(
    ("name", "like"), [(n, like) for n in BUILT_IN for like in BUILT_IN[n].dialects]
)
def test_a_dialect_is_only_its_settings(name, like):
    named, spelled_out = (
        BUILT_IN[name](like=like),
        BUILT_IN[name](**BUILT_IN[name].dialects[like].settings),
    )
    assert (named, hash(named)) == (spelled_out, hash(spelled_out))
    assert (named.like, spelled_out.like) == (like, None)


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("like", ["caffe", 3, ["optax"]])
def test_an_unknown_dialect_lists_the_known_ones(name, like):
    with pytest.raises(ValueError, match=f"{name} has no dialect") as error:
        BUILT_IN[name](like=like)
    assert all(repr(known) in str(error.value) for known in BUILT_IN[name].dialects)


@pytest.mark.parametrize(("kind", "name"), SETTINGS)
def test_every_setting_refuses_a_foreign_object_by_name(kind, name):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must .*object"):
        kind(**{name: object()})


@pytest.mark.parametrize(("kind", "name"), NUMBERS)
def test_every_number_refuses_what_is_out_of_range_or_no_number(kind, name):
    for value in (-1e-9, math.nan, math.inf, 1e39, 10**400, -(10**400)):
        with pytest.raises(ValueError, match=f"^{name} must"):
            kind(**{name: value})
    for value in ("0.1", None, True, 1j, [0.1, 0.2]):
        with pytest.raises(TypeError, match=f"^{name} must be a number"):
            kind(**{name: value})


@pytest.mark.parametrize(("kind", "name"), SETTINGS)
def test_every_option_takes_its_values_and_no_others(kind, name):
    check, default = kind._settings()[name].check, getattr(kind(), name)
    if isinstance(check, OneOf):
        needs = {"amsgrad": True} if name == "amsgrad_correction" else {}
        assert all(getattr(kind(**{name: x}, **needs), name) == x for x in check.choices)
        with pytest.raises(ValueError, match=f"^{name} must be one of '{check.choices[0]}'"):
            kind(**{name: "other"})
    elif isinstance(default, bool):
        assert kind(**{name: not default}) != kind()
        with pytest.raises(TypeError, match=f"^{name} must be True or False"):
            kind(**{name: "false"})
    else:
        assert kind(**{name: default}) == kind()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Adam(betas=(1, 0.9)), ValueError, r"betas\[0\] must lie in \[0, 1\)"),
        (lambda: Adam(betas=(0.9, 1 - 1e-9)), ValueError, r"betas\[1\] .* is 1 in float32"),
        (lambda: Lion(betas=(0.9, 1.1)), ValueError, r"betas\[1\] must lie in \[0, 1\]"),
        (lambda: Lion(betas=(0.9,)), ValueError, "betas must hold 2 values"),
        (lambda: Lion(betas=0.9), TypeError, "betas must be a tuple"),
        (lambda: RMSprop(alpha=1), ValueError, r"alpha must lie in \[0, 1\)"),
        (lambda: SGD(momentum=1.5), ValueError, "momentum must lie in"),
        (lambda: Lion(caution_floor=0), ValueError, "caution_floor must be .* greater than 0"),
        (lambda: Lion(reference_lr=0), ValueError, "reference_lr must be .* greater than 0"),
        (lambda: Lion(lr=0, decay_scale="relative"), ValueError, "no reference_lr, lr must"),
        (lambda: Lion(decay="l2", cautious_decay=True), ValueError, 'need decay="decoupled"'),
        (lambda: Lion(decay="l2", decay_scale="squared"), ValueError, 'need decay="decoupled"'),
        (lambda: Lion(slot_dtype="uint8"), TypeError, "slot_dtype must be int8, bfloat16"),
        (lambda: Lion(slot_dtype=["bfloat16"]), TypeError, "slot_dtype must be a dtype or a dict"),
        (lambda: Lion(slot_dtype={"mu": "float16"}), ValueError, "no 'mu'; it has exp_avg"),
        (lambda: Lion(clip=1.0), TypeError, "clip must be a lion_core.Clip"),
        (lambda: Lion(clip={"max": 1}), ValueError, "clip has no 'max'; it has value, norm"),
        (lambda: Lion(use_triton=True), TypeError, "use_triton"),
        (lambda: Lion(1e-4, (0.9, 0.99), 0.0, True), TypeError, "positional"),
        (Clip, ValueError, "exactly one"),
        (lambda: Clip(value=1, norm=1), ValueError, "exactly one"),
        (lambda: Clip(norm=0), ValueError, "clip.norm must be .* greater than 0"),
        (lambda: Clip(norm=1e-40), ValueError, "clip.norm .* counts as 0 in float32"),
        (Rule, TypeError, "choose one of the rules: .*Lion"),
    ],
)
def test_a_bad_argument_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_the_ends_of_the_ranges_are_legal():
    assert Lion(lr=0, betas=(0, 1)).betas == (0, 1)
    assert Adam(betas=(0, 1 - 2**-24), eps=0).eps == 0


def test_equal_values_in_other_spellings_give_one_rule():
    plain = Lion(0.5, (0.5, 1.0), slot_dtype="bfloat16", no_decay=NoDecay(("b",)), maximize=True)
    other = Lion(np.float32(0.5), [0.5, 1], slot_dtype=bfloat16, no_decay="b", maximize=np.True_)
    assert (plain, plain.to_json()) == (other, other.to_json())
    assert Adam(weight_decay=0.01, decay="decoupled") != AdamW()


def test_the_reference_lr_is_the_lr_that_the_rule_was_built_with():
    rule = Lion(0.5, decay_scale="relative")
    assert rule.reference_lr == dataclasses.replace(rule, lr=0.1).reference_lr == 0.5


@pytest.mark.parametrize("rule", [*EVERY_RULE, RECIPE], ids=repr)
def test_a_rule_is_a_frozen_value(rule):
    rule.init({"bias": np.ones(2)})  # This fills its caches.
    copies = [pickle.loads(pickle.dumps(rule)), copy.deepcopy(rule)]
    for other in [*copies, eval(repr(rule), dict(vars(lion_core)))]:
        assert (other, hash(other), other.like) == (rule, hash(rule), rule.like)
    with pytest.raises(dataclasses.FrozenInstanceError):
        rule.lr = 1.0


def test_the_repr_holds_only_what_was_chosen():
    assert repr(AdamW(like="keras", eps=1e-8)) == "AdamW(lr=0.001, eps=1e-08, like='keras')"


def test_patterns_may_come_in_any_sequence_or_set():
    for names in ({"norm", "bias"}, UserList(["bias", "norm"])):
        assert Lion(no_decay=names).no_decay == NoDecay(names) == NoDecay(["bias", "norm"])
