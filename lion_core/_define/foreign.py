"""The options of torch.optim and other torch packages, as they appear in arguments and groups."""

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import ml_dtypes

from .._clip import Clip
from .._rule import Rule
from .._rules import Adafactor, Adam, AdamW, AdEMAMix, Lamb, Lion, Prodigy, ScheduleFreeAdamW
from .._util.checks import Several, flag
from .._util.dtypes import HALF, to_numpy
from .dialect import Dialect
from .spelling import USUAL, stock_settings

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
_UNSUPPORTED_IN: dict[type[Rule], dict[str, Any]] = {
    AdEMAMix: dict.fromkeys(("fixed_decay", "cautious", "stable_adamw"), False)
}
_PRODIGY_FIRST = ["betas", "beta3", "decouple", "use_bias_correction", "d_coef", "growth_rate"]
_PRODIGY_FIRST += Prodigy()._shared


def dialects_of(kind: type[Rule]) -> dict[str, Dialect]:
    """Those whose stock optimizer is a torch optimizer."""
    return {like: d for like, d in kind.dialects.items() if d.optimizer and like not in USUAL}


def translate(kind: type[Rule], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with other libraries' names replaced by ours. Keys of the user's own stay."""
    rest = dict(options)
    ours = _take_spelled(Adam if issubclass(kind, AdamW) else kind, rest)  # torch's is an Adam.
    if (ours.get("decay"), rest.get("decay")) == ("decoupled", "cautious"):  # That is one kind.
        del ours["decay"]
    if issubclass(kind, Lion):
        ours |= _take_lions(rest, ours)
    if issubclass(kind, Prodigy):
        ours |= _take_prodigys(rest)
    if issubclass(kind, Adafactor) and "eps" in rest:
        ours["eps1"], ours["eps2"] = Several(lambda _, x: x, 2)("eps", rest.pop("eps"))
    if issubclass(kind, Lamb) and "max_grad_norm" in rest:
        limit = rest.pop("max_grad_norm")
        ours["clip"] = None if limit is None else Clip(global_norm=limit)
    for name, harmless in (_UNSUPPORTED | _UNSUPPORTED_IN.get(kind, {})).items():
        if name not in kind._settings() and rest.pop(name, harmless) != harmless:
            raise ValueError(f"{kind.__name__} does not support {name}={options[name]!r}")
    return rest | ours


def as_read(groups: Sequence[Mapping[str, Any]]) -> list[Any]:
    """A stock optimizer's groups, as its step reads them. prodigyopt's mostly reads the first."""
    if groups and groups[0].keys() >= {"k", "scheduled_lr", "train_mode"}:  # schedulefree's
        stale = ("scheduled_lr", "rule_id", "updates")
        return [
            {k: x for k, x in group.items() if k not in stale}
            | {"step": group["k"], "lr_max": max(group["lr_max"], 0.0)}
            for group in groups
        ]
    if not groups or not groups[0].keys() >= {*_PRODIGY_FIRST, "fsdp_in_use"}:
        return list(groups)
    first = {name: groups[0][name] for name in _PRODIGY_FIRST}
    unread = ("fsdp_in_use", "d_hat", "d_denom")
    return [{k: x for k, x in group.items() if k not in unread} | first for group in groups]


def flat_slots(kind: type[Rule]) -> set[str]:
    return {name for dialect in dialects_of(kind).values() for name in dialect.flat.split()}


def optional_slots(rule: Rule) -> set[str]:
    """Those that a stock optimizer's state may lack. A momentum starts when it rises from 0."""
    is_idle = isinstance(rule, Prodigy) and not rule.betas[0]
    return {"momentum_buffer", *rule._shared, *["exp_avg"] * is_idle}


def respelled(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A tensor's state with our names, if AdEMAMix's authors' class has made it.

    That has no fast momentum where `b1` is 0. Then no step reads the last one, so any will do.
    """
    if not state.keys() >= {"exp_avg_fast", "exp_avg_slow"}:
        return state
    rest = dict(state)
    fast = rest.pop("exp_avg_fast")
    return rest | {"exp_avg": copy.deepcopy(state["exp_avg_slow"]) if fast is None else fast}


def stock_options(kind: type[Rule], group: Mapping[str, Any]) -> dict[str, Any]:
    """What a stock class needs in a group to go on with our formula."""
    if issubclass(kind, Lion) and group.get("decay_scale") == "squared":
        return {"corrected_weight_decay": True, "max_lr_snapshot": group["reference_lr"]}
    if issubclass(kind, ScheduleFreeAdamW) and not (group.get("r") or group.get("weight_lr_power")):
        return {"k": int(group.get("updates", 0))}  # Otherwise it is a shared slot.
    options = (Adam if kind is AdamW else kind).dialects.get("torch", Dialect()).options.items()
    group = {**group, "decay": "decoupled"} if group.get("decay") == "cautious" else group
    chosen = [asked for (setting, value), asked in options if group.get(setting) == value]
    return {name: value for asked in chosen for name, value in asked.items()}


def added_options(kind: type[Rule], group: Mapping[str, Any]) -> dict[str, Any]:
    """Our settings in a group of torch.optim's class, where a user's labels may have such names."""
    stock = stock_settings(kind, "torch") if "torch" in kind.dialects else ()
    found = {}
    for name, about in kind._settings().items():
        if name in stock or name not in group:
            continue
        if name in ("schedule", "clip", "no_decay") and not isinstance(group[name], dict | None):
            continue
        with suppress(TypeError, ValueError):
            about.check(name, group[name])
            found[name] = group[name]
    return found


def declined_options(kind: type[Rule], group: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of the settings whose flag is off in a group that torch.optim saved."""
    options = kind.dialects.get("torch", Dialect()).options.items()
    off = [setting for (setting, _), asked in options if any(group.get(n) is False for n in asked)]
    return {setting: (kind._defaults() | kind._preset("torch"))[setting] for setting in off}


def is_from_torch(group: Mapping[str, Any]) -> bool:
    """Whether torch.optim saved the group. It keeps our keys from an earlier load, unread."""
    return "differentiable" in group


def implied_options(kind: type[Rule], group: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a saved group does not name, because its library has no other formula."""
    if is_from_torch(group):
        library = "torch"
    elif "alpha_warmup" in group and kind is AdEMAMix:
        return {"decay": "decoupled"}
    elif "lr_in_momentum" in group:  # timm's RMSpropTF
        library = "timm"
    else:
        return {}
    preset = kind._preset(library if library in kind.dialects else None)
    return {name: value for name, value in preset.items() if isinstance(value, bool | str)}


# Each of these takes the arguments that it knows out of `rest`, and returns our settings for them.


def _take_spelled(kind: type[Rule], rest: dict[str, Any]) -> dict[str, Any]:
    """What the dialects list under `names` and `options`."""
    settings, ours, asked_by = kind._settings(), {}, dict[str, str]()
    for dialect in dialects_of(kind).values():
        named = {name: rest.pop(name) for name in {*dialect.names.values()} & rest.keys()}
        for setting, name in dialect.names.items():
            if name in named:
                ours[setting] = settings[setting].check(name, named[name])
        for (setting, value), asked in dialect.options.items():
            for name in asked.keys() & rest.keys():
                if name == setting and not isinstance(rest[name], bool):
                    continue  # It has our own kind of value.
                if flag(name, rest.pop(name)) == asked[name]:
                    if asked_by.setdefault(setting, name) != name:
                        raise ValueError(f"{asked_by[setting]} and {name} cannot both be True")
                    ours[setting] = value
                elif name == setting or setting in dialect.settings:
                    ours[setting] = dialect.settings.get(setting, settings[setting].default)
    return ours


def _take_lions(rest: dict[str, Any], spelled: Mapping[str, Any]) -> dict[str, Any]:
    """What timm's and lion-pytorch's arguments imply beyond the settings `spelled` above."""
    ours: dict[str, Any] = {}
    max_lr = rest.pop("max_lr_snapshot", None)
    if spelled.get("decay_scale") == "squared" and max_lr is not None:
        ours["reference_lr"] = max_lr
    if "caution_factor" in spelled:
        floor = rest.get("caution_floor", Lion._preset("lion-pytorch")["caution_floor"])
        ours |= {"caution": spelled["caution_factor"] < 1, "caution_floor": floor}
    if flag("use_triton", rest.pop("use_triton", False)):
        ours["fused"] = True
    return ours


def _take_prodigys(rest: dict[str, Any]) -> dict[str, Any]:
    if (every := rest.pop("slice_p", 1)) != 1:
        raise ValueError(
            f"Prodigy does not support slice_p={every!r}, since which weights that picks depends "
            'on their layout and sharding. For less memory, pass slot_dtype="int8"'
        )
    if rest.pop("fsdp_in_use", False):
        raise ValueError(
            "Prodigy takes no fsdp_in_use=True: it finds the shards of torch's own wrappers by "
            "itself, and cannot sum over those of others"
        )
    return {"growth_rate": None} if rest.get("growth_rate") == math.inf else {}


def adafactor_eps1(dtype: str) -> float | None:
    """What `eps1=None` means in torch, where a group's first weight has this dtype.

    torch takes that dtype's epsilon, and a rule the working precision's.
    """
    return float(ml_dtypes.finfo(to_numpy(dtype)).eps) if dtype in HALF else None
