"""Rules that reduce over the whole model, in every way that `extend` allows."""

from itertools import cycle

import numpy as np

import lion_core
from lion_core import extend as ex
from lion_core._util.dtypes import to_numpy


class Pooled(ex.Rule, name="tests.Pooled"):
    """Two rounds of totals, a tensor's own norm inside a term, and shared slots."""

    lr: float = 0.1
    slots = {
        "m": ex.Slot(),
        "own": ex.Slot(1.0, axes=()),
        "reach": ex.Slot(0.5, shared=True),
        "elapsed": ex.Slot(shared=True),
    }

    def update(self, p, g, s):
        s.m = 0.9 * s.m + g
        s.own = 0.5 * s.own + ex.max(g * g) / (1 + abs(ex.sum(p)))
        top = ex.max(-abs(s.m) - 1, over="model")
        along = ex.sum(p * g / (1 + ex.norm(g)), over="model")
        spread = ex.norm(s.m * s.reach - top, over="model")
        s.reach = ex.clip(s.reach + along / spread, 0.1, 2.0)
        s.elapsed = s.elapsed + self.lr / s.step
        return -s.elapsed * s.reach * s.m / spread


class PooledRows(ex.Rule, name="tests.PooledRows"):
    """A total beside reductions along an axis."""

    slots = {"rows": ex.Slot(axes=(0,)), "path": ex.Slot(shared=True)}

    def update(self, p, g, s):
        s.path = s.path + ex.sum(abs(g * p), over="model")
        if len(self.shape) == 2:
            s.rows = ex.max(g, 1) + ex.sum(g * g, 1)
        return -self.lr * g / (s.path + abs(s.rows))


class Paced(ex.Rule, name="tests.Paced"):
    """One total, and so quick to compile. One shared slot needs it, and the other does not."""

    start: float = 0.5

    @property
    def slots(self):
        shared = {"path": ex.Slot(self.start, shared=True), "elapsed": ex.Slot(shared=True)}
        return {"m": ex.Slot(), **shared}

    def update(self, p, g, s):
        s.m = 0.9 * s.m + g
        s.path = s.path + self.lr * ex.sum(abs(s.m * p), over="model")
        s.elapsed = s.elapsed + self.lr
        return -s.elapsed * s.m / s.path


PACED = Paced(0.25)
CLIP = lion_core.Clip(global_norm=2.0)
POOLED = Pooled(clip=CLIP, weight_decay=0.1, no_decay=["bias"])
PARTS = lion_core.Partition(
    [lion_core.Part(Pooled(lr=0.2), "weight"), lion_core.Part(lion_core.SGD(0.1), "bias"), Pooled()]
)

SHAPES = {"weight": (5, 7), "bias": (7,), "scale": ()}
#: A rule, and the arguments of its `problem`.
CASES = {
    "clipped": (POOLED,),
    "rows": (PooledRows(),),
    "parts": (PARTS,),
    "mixed": (POOLED, ("bfloat16", "float64", "float32")),
    "complex": (POOLED, ("complex64",)),
    "int8": (POOLED.replace(slot_dtype="int8"), ("float16",), {"weight": (40, 13), "bias": (3,)}),
    "large": (POOLED, ("float32",), {"weight": (701, 953), "bias": (3,)}),
}


def problem(dtypes=("float32",), shapes=SHAPES, steps=3):
    """Parameters, which take those dtypes in turn, and their gradients for each step."""
    random = np.random.default_rng(0)

    def one(shape, dtype):
        real, imaginary = random.normal(size=(2, *shape))
        return np.asarray(real + 1j * imaginary if "complex" in dtype else real, to_numpy(dtype))

    params, *stream = (
        dict(zip(shapes, map(one, shapes.values(), cycle(dtypes)), strict=True))
        for _ in range(steps + 1)
    )
    return params, stream
