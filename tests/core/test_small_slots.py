"""Slots of one scalar or some axes, in snapshots."""

import numpy as np
import pytest

from lion_core import NAdam, Snapshot
from lion_core._util.lazy import Stored
from lion_porting.mapping.known import Known
from lion_porting.snapshot import Model, Plan, Reading, Run, Target
from tests.support.own_rules import RowsAndColumns

W = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
AXES = {"rows": np.float32([1, 2, 3, 4]), "columns": np.float32([5, 6, 7])}


def snapshot(rule, **tensors):
    readings = {name: Reading(rule, 1, *x) for name, x in tensors.items()}
    return Run("torch", 1, readings).snapshot(rule)


def restored(snap, weight, mapping=None):
    slots = dict.fromkeys(snap.rule.slots, "float32")
    targets = {"w": Target(snap.rule, "float32", slots, None)}
    model = Model(Known("jax"), {"w": Stored(weight.shape, weight.dtype, lambda: weight)})
    plan = Plan(snap, model, targets, mapping=mapping, weights=False, accept=(), scheduled=False)
    return {name: plan.slot("w", name).tolist() for name in slots}


@pytest.mark.parametrize("weight", [W, W * 1j])
def test_a_file_keeps_their_shape_and_precision(tmp_path, weight):
    rule = NAdam()
    snapshot(rule, w=(weight, {"mu_product": np.array(0.3, "f")})).save(
        tmp_path / "s", slot_dtype="bfloat16"
    )
    found = Snapshot.load(tmp_path / "s")._slot("mu_product")["w"]
    assert (found.shape, found.dtype, found) == ((), np.float32, np.float32(0.3))


def test_a_slot_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"slot 'rows' of 'w' has shape \(3,\), not \(4,\)"):
        snapshot(RowsAndColumns(), w=(W, {**AXES, "rows": AXES["columns"]}))


def test_a_scalar_follows_any_layout_but_joins_only_its_equal():
    def two(a, b):
        halves = {"a": (W[:2], a), "b": (W[2:], b)}
        return snapshot(
            NAdam(), **{k: (w, {"mu_product": np.array(x, "f")}) for k, (w, x) in halves.items()}
        )

    joined = {"w": (["a", "b"], lambda a, b: np.concatenate([a, b]).T)}
    assert restored(two(0.5, 0.5), W.T, joined)["mu_product"] == 0.5
    with pytest.raises(ValueError, match=r"slot 'mu_product' of 'w' has axes=\(\)"):
        restored(two(0.5, 0.25), W.T, joined)


def test_axes_move_with_the_weights_where_they_can():
    snap = snapshot(RowsAndColumns(), w=(W, AXES))
    flipped = restored(snap, W[::-1, None], {"w": ("w", lambda w: w[::-1, None])})
    assert flipped == {"rows": [4, 3, 2, 1], "columns": [5, 6, 7]}
    with pytest.raises(ValueError, match=r"slot 'rows' of 'w' has axes=\(0,\).* other axes"):
        restored(snap, W.T)
    fresh = restored(snapshot(RowsAndColumns(), w=(W, {})), W.T)
    assert fresh == {"rows": [1, 1, 1], "columns": [2, 2, 2, 2]}
