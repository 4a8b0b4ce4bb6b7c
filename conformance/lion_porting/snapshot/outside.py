"""What a training loop does outside its optimizer, as settings of the rule."""

import math

from lion_core import Clip, Rule
from lion_core._util.checks import record

from .file import Scheduled

#: `torch.nn.utils.clip_grad_norm_` adds it to the norm.
_TORCH_CLIP_EPS = 1e-6


def with_torch_clip(rule: Rule, clip: Clip | None) -> Rule:
    """With the clipping of `torch.nn.utils` before each step."""
    if (clip := record(Clip, "Clip(global_norm=1.0)")("clip", clip)) is None:
        return rule
    if rule.clip:
        raise ValueError("both the loop and the optimizer clip, and a rule can do so once")
    return rule.replace(clip=clip, clip_eps=0.0 if clip.value else _TORCH_CLIP_EPS)


def checked_schedule(scheduled: Scheduled, rule: Rule, count: int) -> Scheduled:
    """Raises ValueError unless it leads to the rule's live lr after `count` updates."""
    lr, schedule = scheduled
    if rule.schedule:
        raise ValueError("the optimizer has a schedule of its own")
    live = rule.replace(lr=lr, schedule=schedule)._next_lr(count)
    if not math.isclose(live, rule.lr, rel_tol=1e-4, abs_tol=1e-6 * lr):
        raise ValueError(
            f"after {count} updates the lr is {rule.lr:.6g}, but the schedule gives {live:.6g} "
            f"from a base of {lr:.6g}"
        )
    return scheduled
