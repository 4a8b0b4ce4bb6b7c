"""The options of torch.optim, timm and lion-pytorch, as they appear in arguments and groups."""

from collections.abc import Mapping
from typing import Any

from lion_core import Clip, Rule
from lion_core._define.registry import BUILT_IN
from lion_core._util.checks import flag, fraction

# Options that we have no formula for, each with the value at which it does nothing.
_UNSUPPORTED = {
    "differentiable": False,
    "grad_averaging": True,
    "caution": False,
    "corrected_weight_decay": False,
    "decoupled_weight_decay": False,
    "cautious_wd": False,
    "cautious_factor": 1.0,
}


def translate(kind: type[Rule], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with other libraries' names replaced by ours. Keys of the user's own stay."""
    rest = dict(options)
    ours = _TRANSLATORS.get(kind.__name__, _nothing)(rest)
    for name, harmless in _UNSUPPORTED.items():
        if name not in kind._settings() and rest.pop(name, harmless) != harmless:
            raise ValueError(f"{kind.__name__} does not support {name}={options[name]!r}")
    return rest | ours


def stock_options(kind: type[Rule], group: Mapping[str, Any]) -> dict[str, Any]:
    """What torch.optim's or timm's class of this name must find in a group to keep its formula.

    Only where it must: `torch.distributed.checkpoint` refuses a file that lacks one of our keys.
    """
    if kind.__name__ == "Adam" and group.get("decay") == "decoupled":
        return {"decoupled_weight_decay": True}
    if kind.__name__ == "Lion" and group.get("decay_scale") == "squared":
        return {"corrected_weight_decay": True, "max_lr_snapshot": group["reference_lr"]}
    return {}


def is_from_torch(group: Mapping[str, Any]) -> bool:
    """Whether torch.optim saved the group. It keeps our keys from an earlier load, unread."""
    return "differentiable" in group


def implied_switches(kind: type[Rule], group: Mapping[str, Any]) -> dict[str, Any]:
    """The switches that a saved group does not name, because its library has no other formula."""
    if is_from_torch(group):
        library = "torch"
    elif "lr_in_momentum" in group:  # timm's RMSpropTF
        library = "timm"
    else:
        return {}
    preset = kind._preset(library if library in kind.dialects else None)
    return {name: value for name, value in preset.items() if isinstance(value, bool | str)}


# Each of these takes the options that it knows out of `rest`, and returns our settings for them.


def _nothing(rest: dict[str, Any]) -> dict[str, Any]:
    return {}


def _lion(rest: dict[str, Any]) -> dict[str, Any]:
    ours: dict[str, Any] = {}
    relative = _take_flag(rest, "decoupled_weight_decay")
    squared = _take_flag(rest, "corrected_weight_decay")
    max_lr = rest.pop("max_lr_snapshot", None)
    if relative and squared:
        raise ValueError("decoupled_weight_decay and corrected_weight_decay cannot both be True")
    if relative or squared:
        ours["decay_scale"] = "relative" if relative else "squared"
    if squared and max_lr is not None:
        ours["reference_lr"] = max_lr
    if "cautious_factor" in rest:
        factor = fraction("cautious_factor", rest.pop("cautious_factor"))
        floor = rest.get("caution_floor", BUILT_IN["Lion"]._preset("lion-pytorch")["caution_floor"])
        ours |= {"caution": factor < 1, "caution_factor": factor, "caution_floor": floor}
    if "cautious_wd" in rest:
        ours["cautious_decay"] = _take_flag(rest, "cautious_wd")
    if _take_flag(rest, "use_triton"):
        ours["fused"] = True
    return ours


def _lamb(rest: dict[str, Any]) -> dict[str, Any]:
    ours = _decoupled(rest, "decoupled_decay")
    if isinstance(rest.get("bias_correction"), bool):
        ours["bias_correction"] = "moments" if rest.pop("bias_correction") else "none"
    if "always_adapt" in rest:
        ours["trust_ratio"] = "always" if _take_flag(rest, "always_adapt") else "if_decayed"
    if "max_grad_norm" in rest:
        limit = rest.pop("max_grad_norm")
        ours["clip"] = None if limit is None else Clip(global_norm=limit)
    return ours


def _adam(rest: dict[str, Any]) -> dict[str, Any]:
    return _decoupled(rest, "decoupled_weight_decay")


def _rmsprop(rest: dict[str, Any]) -> dict[str, Any]:
    ours = _decoupled(rest, "decoupled_decay")
    if "lr_in_momentum" in rest:
        ours["lr_in_buffer"] = _take_flag(rest, "lr_in_momentum")
    return ours


def _decoupled(rest: dict[str, Any], name: str) -> dict[str, Any]:
    return {"decay": "decoupled"} if _take_flag(rest, name) else {}


def _take_flag(rest: dict[str, Any], name: str) -> bool:
    return flag(name, rest.pop(name, False))


_TRANSLATORS = {"Lion": _lion, "Lamb": _lamb, "Adam": _adam, "AdamW": _adam, "RMSprop": _rmsprop}
