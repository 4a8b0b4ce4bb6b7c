"""Clipping that a loop does before its optimizer, which a trace holds only as its result."""

import numpy as np

from lion_conformance._common.arrays import wide
from lion_core import SGD, Clip, Rule
from lion_core._clip import kind_and_limit

from .gaps import Arrays

#: Of a clipped norm, against its limit: torch adds 1e-6 to the divisor, and sums in float32.
_ROUNDING, _CLIP_EPS = 2e-5, 1e-6


def loop_clips(grads: Arrays) -> list[Clip]:
    """The clips that leave gradients of this size. Unlike chance, a limit has one or two digits."""
    arrays = [wide(grad) for grad in grads.values()]
    with np.errstate(all="ignore"):
        norms = [float(np.linalg.norm(x)) for x in arrays]
    sizes = {
        "global_norm": float(np.linalg.norm(norms)),
        "norm": max(norms, default=0),
        "value": max((float(np.max(np.abs(x), initial=0)) for x in arrays), default=0),
    }
    return [
        Clip(**{kind: limit})
        for kind, size in sizes.items()
        if 1e-4 <= (limit := float(f"{size:.2g}")) < 1e30
        and -_ROUNDING - _CLIP_EPS / limit <= size / limit - 1 <= _ROUNDING
    ]


def same_clip(a: Clip | None, b: Clip) -> bool:
    """A rule's limit may have been through float32."""
    if a is None:
        return False
    (kind, limit), (other_kind, other_limit) = kind_and_limit(a), kind_and_limit(b)
    return kind == other_kind and abs(limit / other_limit - 1) < _ROUNDING


def preparation(rule: Rule) -> SGD:
    """The rule whose update is the gradient as this one sees it: clipped, and maybe negated."""
    clip_eps = rule.clip_eps * bool(rule.clip)
    return SGD(1.0, maximize=not rule.maximize, clip=rule.clip, clip_eps=clip_eps)


def prepared(grads: Arrays, by: SGD) -> dict[str, np.ndarray]:
    grads = {n: g.astype(complex if g.dtype.kind == "c" else float) for n, g in grads.items()}
    zeros = {name: np.zeros_like(grad) for name, grad in grads.items()}
    return by.step(zeros, grads, by.init(zeros))[0]
