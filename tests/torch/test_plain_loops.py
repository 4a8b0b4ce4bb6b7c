"""Rules that work along axes, in plain operations: a large tensor is taken a piece at a time."""

import math

import pytest
import torch

from lion_core import Adafactor, Clip, Muon
from lion_core import extend as ex
from lion_engines.torch.runners import plain_loops
from tests.support.own_rules import RowsAndColumns

from .devices import warm_optimizer, watched
from .support import Twin

EMBEDDING, EXPERTS = (128256, 4096), (3, 4096, 14336)
INT8 = Adafactor(momentum=0.9, slot_dtype="int8")


class Spread(ex.Rule, name="tests.Spread"):
    """Whole slots that vary along one axis or none, a scalar slot, and a share along an axis."""

    slots = {"rows": ex.Slot(), "same": ex.Slot(), "one": ex.Slot(1.0, axes=())}

    def update(self, p, g, s):
        step = s.rows + s.same + s.one * g
        s.rows, s.same = ex.mean(g > 0, -1), self.lr * s.step
        s.one = 0.5 * s.one + ex.norm(g - ex.mean(p, 0))
        return -self.lr * step


@pytest.mark.parametrize(
    ("rule", "shape", "dtype", "operations"),
    [
        (Adafactor(), EMBEDDING, torch.float32, 950),
        (Adafactor(), EMBEDDING, torch.bfloat16, 2300),
        (Adafactor(), (4096, 4096), torch.float32, 950),
        (Adafactor(), (10**7, 16), torch.float32, 1700),
        (RowsAndColumns(), EMBEDDING, torch.float32, 400),
        pytest.param(Adafactor(kahan=False), EXPERTS, torch.bfloat16, 3000, marks=pytest.mark.slow),
        pytest.param(INT8, EMBEDDING, torch.float32, 2300, marks=pytest.mark.slow),
    ],
)
def test_temporaries_take_at_most_one_tensor(rule, shape, dtype, operations):
    watch = watched(warm_optimizer(rule, [shape], dtype).step)
    assert watch.peak <= math.prod(shape) * dtype.itemsize
    assert len(watch.calls) <= operations
    assert not watch.faults


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [
        (Adafactor(weight_decay=0.1, clip=Clip(global_norm=1.0)), "float32"),
        (Adafactor(like="optax", min_dim_size_to_factor=2, momentum=0.9, kahan=False), "bfloat16"),
        (INT8, "float16"),
        (RowsAndColumns(), "float64"),
        (Spread(slot_dtype="int8"), "float32"),
    ],
    ids=lambda x: x if isinstance(x, str) else x._name,
)
def test_values_in_pieces_of_rows_of_parts_of_rows_and_of_blocks(rule, dtype, monkeypatch):
    monkeypatch.setattr(plain_loops, "_CPU_BYTES", 0)
    shapes = {"odd": (67, 13), "wide": (2, 768), "stacked": (2, 16, 32), "row": (1, 300)}
    twin = Twin(rule, dtype, shapes, foreach=True)
    twin.run()
    twin.scramble_small_slots()
    twin.run()


@pytest.mark.parametrize("kind", [Adafactor, Muon])
def test_a_whole_tensors_norm_beside_sums_along_axes(kind):
    shapes = {"small": (3, 5), "empty": (0, 3)}
    Twin(kind(clip=Clip(norm=0.5)), shapes=shapes, foreach=True).run(2)
