"""The replay that `diff` and `audit` share follows the reference, on a sample where it can."""

import numpy as np
import pytest

from lion_core import Adafactor, AdamW, Clip, Lamb, Muon, NAdam
from lion_core._ir.shapes import Form
from lion_porting.replay import Replay
from lion_porting.totals import with_norm


@pytest.mark.parametrize(
    ("rule", "dtype", "sampled"),
    [
        (AdamW(clip=Clip(global_norm=1.0)), np.float32, True),
        (AdamW(), np.complex64, True),
        (NAdam(), np.float64, True),
        (AdamW(slot_dtype="int8"), np.float32, False),
        (Lamb(), np.float32, False),
        (Adafactor(), np.float32, False),
        (Muon(), np.float32, False),
    ],
    ids=str,
)
def test_it_explains_the_reference_and_not_twice_its_lr(rule, dtype, sampled):
    random, shape = np.random.default_rng(0), (16, 32)
    params = {"w": random.normal(size=shape).astype(dtype)}
    state = rule.init(params)
    replay = Replay.of(Form(shape, 0), params["w"].dtype.name, [rule], elements=64)
    assert len(replay.pick(params["w"])) == (64 if sampled else 512)
    for updates in range(3):
        grad, before = random.normal(size=shape).astype(dtype), replay.pick(params["w"])
        params, state = rule.step(params, {"w": grad}, state)
        given = {"updates": updates, "numbers": with_norm(float(np.linalg.norm(grad)))}
        for own, lr in ((replay.fork(), 2 * rule.lr), (replay, rule.lr)):
            found = own.step(rule, before, replay.pick(grad), lr=lr, **given)
            assert found.misses(replay.pick(params["w"])).any() == (own is not replay)
