"""Finding a clip without knowing the rule: beyond the limit, a gradient's size has no effect."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lion_conformance._common.arrays import Tensors
from lion_conformance._harness.vectors.streams import Noise
from lion_core import Clip

from .probed import Probed

# Exponents of two. Squares of gradients must fit into float32.
_HUGE, _TINY = 40, -36
_STEPS = 4
_ALIKE = 1e-3


def find_clip(probed: Probed) -> Clip | None:
    """The kind of clip, with a limit that is only roughly right."""
    stream = probed.stream("clip", steps=_STEPS, param_exponents=(-12, -8), grad_exponents=(0, 0))
    for grads in stream.grads.values():
        grads += np.sign(grads)  # Of one size, so that all reach a limit together.

    def travel(scale: Callable[[np.ndarray], np.ndarray]) -> Tensors:
        grads = {name: (x * scale(x)).astype(x.dtype) for name, x in stream.grads.items()}
        steps = list(probed.run(replace(stream, grads=grads)).steps)
        return {
            name: np.stack([step.weights[name] - start for step in steps])
            for name, start in stream.params.items()
        }

    clipped = travel(lambda x: np.exp2(_HUGE))

    def ignores(exponents: Callable[[np.ndarray], np.ndarray]) -> bool:
        other = travel(lambda x: np.exp2(exponents(x)))
        with np.errstate(all="ignore"):
            return all(
                np.max(np.abs(other[name] - path)) <= _ALIKE * np.max(np.abs(path))
                for name, path in clipped.items()
            )

    def by_step(*exponents: float) -> Callable[[np.ndarray], np.ndarray]:
        return lambda x: np.reshape(exponents, (_STEPS,) + (1,) * (x.ndim - 1))

    falling = by_step(_HUGE + 8, _HUGE, _HUGE - 8, _HUGE)
    if not ignores(falling):
        return None
    noise = Noise("clip scales")
    if ignores(lambda x: _HUGE + noise.integers(-8, 9, x.shape)):
        kind = "value"
    elif ignores(lambda x: falling(x) if x.ndim > 2 else np.array(_HUGE)):
        kind = "norm"
    else:
        kind = "global_norm"

    low, high = float(_TINY), float(_HUGE)
    while high - low > 2:
        middle = (low + high) / 2
        if ignores(by_step(_HUGE, middle, middle, middle)):
            high = middle
        else:
            low = middle
    # A rule such as sign descent ignores the size of all gradients.
    return None if low == _TINY else Clip(**{kind: 2.0 ** (high + (kind != "value"))})
