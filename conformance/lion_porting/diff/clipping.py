"""Clipping that a loop does before its optimizer, which a trace holds only as its result."""

from collections.abc import Mapping

import numpy as np

from lion_core import SGD, Clip, Rule
from lion_core._frontend import kind_and_limit

from ..trace import Loaded
from .gaps import Arrays, epsilon, mapped

#: Of a clipped norm, against its limit: torch adds 1e-6 to the divisor, and sums in float32.
_ROUNDING, _CLIP_EPS = 2e-5, 1e-6


def loop_clips(loaded: Loaded) -> list[Clip]:
    """The clips that leave gradients of this size. Unlike chance, a limit has few digits.

    It may have more, and be met less exactly, if the norm was seen to be larger before.
    """
    before = loaded.step.forward().numbers("grad norm")
    ratio = before[-1] / loaded.grad_norm if before and loaded.grad_norm else None
    if ratio is not None and ratio < 1 + _ROUNDING:
        return []
    is_cut = ratio is not None and abs(ratio - np.rint(ratio)) > _ROUNDING * ratio
    rounding = _ROUNDING + is_cut * epsilon(
        *(x[..., :0] for x in map(np.atleast_1d, loaded.grads.values()))
    )
    sizes = {
        "global_norm": loaded.grad_norm,
        "norm": max(loaded.norms.values(), default=0),
        "value": max((float(np.abs(x).max(initial=0)) for x in loaded.grads.values()), default=0),
    }
    found = {
        kind: limit
        for kind, size in sizes.items()
        for digits in (3 if is_cut else 2, 2, 1)
        if 1e-4 <= (limit := float(f"{size:.{digits}g}")) < 1e30
        and -rounding - _CLIP_EPS / limit <= size / limit - 1 <= rounding
    }
    return [Clip(**{kind: limit}) for kind, limit in found.items()]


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


def prepared(loaded: Loaded, rules: Mapping[str, SGD]) -> Arrays:
    """What a rule does to a tensor's norm it does to each element, but for a clip by value."""
    factors = {}
    for rule in set(rules.values()):
        norms = {name: np.array([loaded.norms[name]]) for name in rules if rules[name] == rule}
        zeros = {name: np.zeros(1) for name in norms}
        by = rule.replace(clip=None) if rule.clip and rule.clip.value else rule
        for name, new in by.step(zeros, norms, by.init(zeros))[0].items():
            factors[name] = float(new[0]) / (loaded.norms[name] or 1)

    def prepare(name: str, grad: np.ndarray) -> np.ndarray:
        grad, clip = grad * np.float32(factors[name]), rules[name].clip
        return np.clip(grad, -clip.value, clip.value) if clip and clip.value else grad

    return mapped(loaded.grads, prepare)
