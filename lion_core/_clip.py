"""Gradient clipping."""

from dataclasses import asdict, dataclass

from ._ir.reductions import norm
from ._ir.value import Value, clamp_max, clamp_min
from ._util.checks import Optional, brief, checked, positive


@dataclass(frozen=True, kw_only=True)
class Clip:
    """A limit on the gradients that the rule sees. The caller's gradients are not changed.

    Give exactly one argument.

    Args:
        value: Limit each element to `[-value, value]`.
        norm: Scale each tensor down to at most this Euclidean norm.
        global_norm: Scale all tensors by one factor, down to at most this norm over all.
    """

    value: float | None = None
    norm: float | None = None
    global_norm: float | None = None

    def __repr__(self) -> str:
        return brief(self)

    def __post_init__(self) -> None:
        checked(self, "clip", **dict.fromkeys(asdict(self), Optional(positive)))
        if sum(limit is not None for limit in asdict(self).values()) != 1:
            raise ValueError(f"clip needs exactly one of value, norm and global_norm, got {self}")


def kind_and_limit(clip: Clip) -> tuple[str, float]:
    return next((kind, limit) for kind, limit in vars(clip).items() if limit is not None)


def clipped(clip: Clip, g: Value, limit: Value, eps: Value, global_norm: Value) -> Value:
    if clip.value is not None:
        return clamp_max(clamp_min(g, -limit), limit)
    size = (global_norm if clip.norm is None else norm(g)) + eps
    return g * (limit / clamp_min(size, limit))
