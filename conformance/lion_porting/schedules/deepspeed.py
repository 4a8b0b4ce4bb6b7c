"""The schedulers of DeepSpeed, from its configuration. Their state is only a count."""

import math
from collections.abc import Mapping
from typing import Any

from lion_core import Schedule

from .building import Scheduled, joined, reading, relative, segment


def from_deepspeed(config: Mapping[str, Any], steps: int, group: Mapping[str, Any]) -> Scheduled:
    """After so many steps. They count from -1, so that each value comes one update late.

    A warm-up that is over becomes a linear one.
    """
    with reading("this scheduler of DeepSpeed"):
        kind, options = config["scheduler"]["type"], config["scheduler"].get("params", {})
        warmup = max(2, options.get("warmup_num_steps", 1000))
        if kind == "WarmupCosineLR":
            peak = config["optimizer"]["params"]["lr"]
            low, end = (
                peak * options.get("warmup_min_ratio", 0.0),
                options.get("cos_min_ratio", 1e-4),
            )
            first, top = 0.0, warmup
            rest = segment("cosine", max(1, options["total_num_steps"] - warmup), peak, peak * end)
        elif kind in ("WarmupLR", "WarmupDecayLR"):
            given = config.get("optimizer", {}).get("params", {}).get("lr", 1e-3)
            peak = options.get("warmup_max_lr", given if kind == "WarmupLR" else 1e-3)
            first = low = options.get("warmup_min_lr", 0.0)
            top, rest = warmup + 1, Schedule(peak=peak)
            if kind == "WarmupDecayLR":
                rest = segment("linear", max(1, options["total_num_steps"] - warmup), peak, low)
        else:
            raise ValueError(f"it is a {kind}")
        if steps <= warmup and options.get("warmup_type") != "linear":
            lrs = tuple(low + (peak - low) * math.log(at, warmup) for at in range(1, top))
            rise = Schedule("piecewise", peak=first, boundaries=tuple(range(1, top)), factors=lrs)
            return relative(joined([rise, rest], [top]), peak)
        if steps <= warmup and kind == "WarmupCosineLR":
            raise ValueError("its linear warm-up, which is not over, overlaps its cosine")
        rise = segment("linear", top - 1, low, peak)
        return relative(joined([Schedule(peak=first), rise, rest], [1, top]), peak)
