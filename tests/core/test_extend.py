"""A user's own rule in NumPy: its values, its settings, its identity and its graph."""

import dataclasses
import pickle
import subprocess
import sys
from typing import Literal

import numpy as np
import pytest
from numpy.testing import assert_allclose

from lion_core import AdamW, Clip, Lamb, Lion, Muon, Rule, Schedule
from lion_core import extend as ex
from lion_core._compile.tracing import program_for
from tests.support.own_rules import OWN_RULES, Drift, Everything, NovoGrad, RowsAndColumns, Signum

from .helpers import after, train

P = np.array([[1.0, -2.0, 0.0], [0.5, 3.0, -1.0]])
GRADS = list(np.random.default_rng(0).normal(size=(4, 2, 3)))


def test_signum_by_hand():
    assert after(Signum(lr=0.25, beta=0.75), [1, 1], [4, 4], [-1, -8]).tolist() == [0.5, 1.0]


def test_a_scalar_slot_and_a_norm_against_numpy():
    p, m, v = P, 0, None
    for g in GRADS:
        v = np.sum(g**2) if v is None else 0.25 * v + 0.75 * np.sum(g**2)
        m = 0.9 * m + g / (np.sqrt(v) + 1e-6) + 0.01 * p
        p = p - 0.01 * m
    found, state = train(NovoGrad(), P, GRADS)
    assert_allclose(found, p, rtol=1e-14)
    assert_allclose(state.slots["v"], v, rtol=1e-14, strict=True)


def test_every_operator_and_function_against_numpy():
    p, row, previous = P, 0.5, 0
    for t, g in enumerate(GRADS, 1):
        d = g - g.mean()
        agrees = ((d * previous > 0) & (p != 0)) | (t <= 2)
        row, previous = 0.9 * row + 0.1 * abs(d) ** 0.6, d
        gate = 1 / (1 + np.exp(-p)) + np.log(1 + row**2)
        size = np.clip(np.sqrt(np.mean(p**2)), 1e-3, 2) / np.sqrt(t)
        p = p - 0.01 * size * agrees * gate * np.sign(d) * (1 - 0.6 ** (t + 1))
    found, state = train(Everything(), P, GRADS)
    assert_allclose(found, p, rtol=1e-13)
    assert_allclose(state.slots["t0"], np.full(P.shape, 0.6**4), rtol=1e-14, strict=True)


def test_slots_with_some_axes_against_numpy():
    rule, rows, columns = RowsAndColumns(), np.array([1.0, 2.0]), np.array([3.0, 4.0, 5.0])
    state = dataclasses.replace(rule.init(P), slots={"rows": rows, "columns": columns})
    found, state = rule.step(P, GRADS[0], state)
    rows = rows / 2 + np.sqrt(np.mean((GRADS[0] * columns) ** 2))
    assert_allclose(state.slots["rows"], rows, rtol=1e-14, strict=True)
    assert_allclose(found, P - 0.075 * GRADS[0] * columns / (1 + rows[:, None]))
    with pytest.raises(TypeError, match="works along axes, so 'w' cannot be complex128"):
        rule.init({"w": P * 1j})


@pytest.mark.parametrize(
    ("shape", "rows", "columns"),
    [((2, 3, 4), (2,), (4,)), ((5,), (5,), (5,)), ((), (), ()), ((0, 3), (0,), (3,))],
)
def test_small_slots_have_their_own_shape_and_the_working_precision(shape, rows, columns):
    p = np.ones(shape, np.float16)
    slots = train(RowsAndColumns(slot_dtype="bfloat16"), p, [p])[1].slots
    found = {name: (slot.shape, slot.dtype.name) for name, slot in slots.items()}
    assert found == {
        "rows": (rows, "float32"),
        "columns": (columns, "float32"),
        "carry": (shape, "int16"),
    }


def test_a_small_slot_of_another_shape_is_refused():
    state = dataclasses.replace(Drift().init(P), slots={"calls": P})
    with pytest.raises(ValueError, match=r"slot 'calls' of '' has shape \(2, 3\), not \(\)"):
        Drift().step(P, P, state)


def test_an_update_of_one_number_moves_every_element():
    found, state = train(Drift(lr=0.5), P, GRADS)
    assert (found.tolist(), state.slots["calls"]) == ((P - 2).tolist(), 4)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"maximize": True}, 4.5),
        ({"weight_decay": 0.25}, 3.0),
        ({"weight_decay": 0.25, "no_decay": {"max_rank": 0}}, 3.5),
        ({"weight_decay": 0.25, "decay": "l2", "maximize": True}, 3.5),
        ({"schedule": Schedule(warmup_steps=2, start=0.5)}, 3.75),
    ],
)
def test_the_settings_of_every_rule_come_with_no_code(settings, expected):
    assert after(Signum(lr=0.5, **settings), 4, 0.5) == expected


def test_a_formula_that_reads_weight_decay_is_not_decayed_again():
    assert after(NovoGrad(lr=1, weight_decay=0.25), 4, 0) == 3
    with pytest.raises(TypeError, match='decay="l2" would do so again'):
        after(NovoGrad(decay="l2"), 4, 0)


def test_floats_compile_nothing_and_other_settings_do():
    def programs(*rules):
        return len({program_for(rule, "float32") for rule in rules})

    assert programs(Everything(), Everything(lr=0.3, out=0.0)) == 1
    assert programs(Everything(), Everything(warmup=3), Everything(centered=False)) == 3


@pytest.mark.parametrize("rule", OWN_RULES, ids=repr)
def test_json_and_pickles(rule):
    rule = dataclasses.replace(rule, clip=Clip(norm=1), schedule=Schedule("cosine", 9))
    assert Rule.from_json(rule.to_json()) == rule == pickle.loads(pickle.dumps(rule))


def test_a_file_that_names_a_rule_imports_nothing():
    code = "import sys, lion_core; lion_core.Rule.from_json(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", code, Signum().to_json()], capture_output=True)
    assert b"unknown rule 'tests.Signum'" in result.stderr
    assert b"its class is not loaded: import its module" in result.stderr


def test_fields_are_checked_by_their_types():
    class Typed(ex.Rule):
        rate: ex.Term[ex.Fraction] = 0.0
        kind: Literal["plain", "signed"] = "plain"
        limit: float | None = None
        weights: tuple[float, ...] = (1, -2)

        def update(self, p, g, s):
            g = g if self.limit is None else ex.minimum(g, self.limit)
            return sum(w * g for w in self.weights) + (self.rate if self.rate else 100)

    assert after(Typed(), 0, 3) == 97
    assert after(Typed(1e-3, 0.5, limit=2, weights=[1, 2, 3]), 0, 3) == 12.5
    for name, value in {"rate": 2, "kind": "other", "limit": "1", "weights": 1, "lr": -1}.items():
        with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
            Typed(**{name: value})


def test_a_number_that_is_chosen_over_a_tensor_stands_for_each_element():
    class Chosen(ex.Rule):
        slots = {"m": ex.Slot(), "one": ex.Slot(0.5, axes=())}

        def update(self, p, g, s):
            s.m = ex.where(s.step == 1, 0.5, g)
            return ex.norm(s.m) + ex.norm(ex.where(s.step == 1, s.one, g))

    assert after(Chosen(), [0] * 16, [1] * 16).tolist() == [4] * 16


def test_a_long_loop_and_functions_of_a_slot_with_axes():
    class Deep(ex.Rule):
        slots = {"rows": ex.Slot(3.0, axes=(0,))}

        def update(self, p, g, s):
            for _ in range(30):
                s.rows = ex.exp(ex.log(s.rows)) * 1.01
            return s.rows

    assert_allclose(after(Deep(), P, P), P + 3 * 1.01**30, rtol=1e-13)


def test_a_rule_may_be_put_together_from_parts():
    class Formula:
        def update(self, p, g, s):
            return self.gain * g + self.offset

    class Gain(ex.Rule):
        gain: float = 2.0

    class Offset(ex.Rule):
        offset: float = 1.0

    class Whole(Formula, Gain, Offset):
        pass

    assert after(Whole(lr=1, weight_decay=0.5, offset=3), 4, 1) == 4 + 2 + 3 - 2


def define(step):
    class Cell(ex.Rule, name="tests.Cell"):
        def update(self, p, g, s):
            return step

    return Cell


def test_a_cell_may_be_run_twice_but_a_name_is_not_shared():
    first, second = define(1), define(2)
    assert (after(first(), 0, 0), after(second(), 0, 0)) == (1, 2)
    assert type(Rule.from_json(first().to_json())) is second
    for name in ("tests.Cell", "Lion"):
        with pytest.raises(ValueError, match=f"the name '{name}' is taken by"):
            type("Other", (Signum,), {}, name=name)
    assert type(Rule.from_json(Lion().to_json())) is Lion


def test_a_subclass_is_another_rule_unless_it_only_adds_a_helper():
    class Slow(Lion):
        lr = 1e-6

    class Helpful(Lion):
        def describe(self):
            return "Lion"

    assert (Slow().lr, Lion().lr) == (1e-6, 1e-4)
    assert type(Rule.from_json(Slow().to_json())) is Slow
    with pytest.raises(ValueError, match=r"belongs to Lion, not to .*Slow"):
        Slow().step(P, P, Lion().init(P))
    assert Helpful().to_json() == Lion().to_json()


def test_a_rule_prints_its_graph():
    assert Signum().graph().splitlines() == [
        "once a step:",
        "  %0 = 1.0 - beta",
        "  %1 = negative(lr)",
        "pass 1, for each element:",
        "  %2 = beta * m",
        "  %3 = %0 * grad",
        "  %4 = %2 + %3",
        "  %5 = sign(%4)",
        "  %6 = %1 * %5",
        "  %7 = param + %6",
        "  m <- %4",
        "  param <- %7",
    ]
    assert "reduce_sum(" in NovoGrad().graph("bfloat16").partition("pass 3")[0]


def test_a_slot_may_not_repeat_an_axis():
    with pytest.raises(ValueError, match="must not repeat an axis"):
        ex.Slot(axes=(0, 0))


class _OwnDecay:
    def update(self, p, g, s):
        return super().update(p, g, s) - self.lr * self.weight_decay * p


@pytest.mark.parametrize("parent", [AdamW, Lion, Muon, Lamb, Signum])
def test_a_subclass_that_applies_the_decay_is_the_only_one_to(parent):
    class Decays(parent, name=f"tests.Decays{parent.__name__}"):
        def update(self, p, g, s):
            return super().update(p, g, s) - self.lr * self.weight_decay * p

    class Mixed(_OwnDecay, parent, name=f"tests.Mixed{parent.__name__}"):
        pass

    class Below(Decays, name=f"tests.Below{parent.__name__}"):
        def update(self, p, g, s):
            return 1.0 * super().update(p, g, s)

    for kind in (Decays, Mixed, Below):
        assert_allclose(after(kind(lr=0.5, weight_decay=0.25), P, 0 * P), P * 0.875, rtol=1e-15)


def test_a_subclass_that_leaves_the_decay_alone_gets_its_parents():
    class Twice(AdamW, name="tests.Twice"):
        def update(self, p, g, s):
            return 2 * super().update(p, g, s)

    assert_allclose(after(Twice(lr=0.5, weight_decay=0.25), P, 0 * P), P * 0.75, rtol=1e-15)
