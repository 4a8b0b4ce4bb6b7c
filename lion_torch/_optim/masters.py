"""DeepSpeed's wrappers, which give an optimizer flat master copies in place of the weights."""

import gc
import sys
from collections.abc import Sequence
from typing import Any

from .groups import Group


def wrapper_of(optimizer: Any) -> Any:
    """None if it has none. They pass no reference to themselves, so their instances are asked."""
    module = sys.modules.get("deepspeed.runtime.base_optimizer")
    kinds = [module.DeepSpeedOptimizer] if module else []
    for kind in kinds:
        kinds += kind.__subclasses__()
    found = (x for x in gc.get_referrers(*kinds) if type(x) in kinds) if kinds else ()
    return next((x for x in found if vars(x).get("optimizer") is optimizer), None)


def can_spread(wrapper: Any) -> bool:
    if _is_stage_3(wrapper):
        return not wrapper.swap_optimizer
    return hasattr(wrapper, "update_lp_params")


def with_masters(wrapper: Any, groups: Sequence[Group]) -> Sequence[Group]:
    """Between steps, ZeRO-3 takes its pieces out of the groups."""
    if not _is_stage_3(wrapper):
        return groups
    owners, pieces = wrapper.sub_group_to_group_id, wrapper.fp32_partitioned_groups_flat
    return [
        {**group, "params": [x for at, x in enumerate(pieces) if owners[at] == number]}
        for number, group in enumerate(groups)
    ]


def spread(wrapper: Any) -> None:
    """Copy the masters into the model, as a step ends by doing."""
    if not _is_stage_3(wrapper):
        wrapper.update_lp_params()
        return
    wrapper._partition_all_parameters()
    for at in range(len(wrapper.fp32_partitioned_groups_flat)):
        wrapper._reassign_or_swap_out_partitioned_parameters(at)
    wrapper._post_step([])


def _is_stage_3(wrapper: Any) -> bool:
    return hasattr(wrapper, "sub_group_to_group_id")
