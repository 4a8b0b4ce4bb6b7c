"""Optimizers of other libraries that compute one of our rules, under names of their own."""

from collections.abc import Collection, Mapping
from typing import Any

from lion_core import SGD, Adafactor, AdEMAMix, Rule
from lion_core._frontend import foreign
from lion_core._util.lazy import Stored

_ADAFACTOR = {"eps", "clip_threshold", "decay_rate", "beta1"}
_ADAFACTOR_FLAGS = {"scale_parameter", "relative_step", "warmup_init"}
_SGD = {"lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize"}
#: All the settings of each.
_SETTINGS = {
    "transformers.Adafactor": {"lr", "weight_decay", *_ADAFACTOR, *_ADAFACTOR_FLAGS},
    "timm.optim.SGDW": {*_SGD, "caution", "corrected_weight_decay"},
    "ademamix.AdEMAMix": {*"lr betas eps alpha beta3_warmup alpha_warmup weight_decay".split()},  # noqa: SIM905
}


def recognised(settings: Collection[str]) -> str | None:
    return next((name for name, own in _SETTINGS.items() if own == set(settings)), None)


def rule_of(name: str, group: Mapping[str, Any]) -> Rule:
    if name == "ademamix.AdEMAMix":
        return AdEMAMix(**{key: group[key] for key in _SETTINGS[name]})
    if name == "timm.optim.SGDW":
        settings = foreign.translate(SGD, {key: group[key] for key in _SETTINGS[name]})
        return SGD(**settings, decay="decoupled", like="torch")
    return Adafactor(
        Adafactor.lr if group["relative_step"] else group["lr"],
        group["decay_rate"],
        eps1=group["eps"][0],
        eps2=group["eps"][1],
        d=group["clip_threshold"],
        weight_decay=group["weight_decay"],
        momentum=group["beta1"] or 0.0,
        like="transformers",
        **{flag: group[flag] for flag in _ADAFACTOR_FLAGS},
    )


def ignores_lr(rule: Rule) -> bool:
    """Then a scheduler only reports the lr."""
    return rule.like == "transformers" and getattr(rule, "relative_step", False)


def respelled(group: Mapping[str, Any], state: Mapping[str, Any]) -> Mapping[str, Any]:
    """The state of transformers' Adafactor as torch's keeps it, and any other with our names."""
    if not _SETTINGS["transformers.Adafactor"] <= group.keys() or "RMS" not in state:
        return foreign.respelled(state)
    kept = {"step": state["step"], "exp_avg": state.get("exp_avg") if group["beta1"] else None}
    if "exp_avg_sq" in state:
        return kept | {"variance": state["exp_avg_sq"]}
    rows, columns = state["exp_avg_sq_row"], state["exp_avg_sq_col"]
    return kept | {
        "row_var": _reshaped(rows, (*rows.shape, 1)),
        "col_var": _reshaped(columns, (*columns.shape[:-1], 1, columns.shape[-1])),
    }


def _reshaped(tensor: Stored, shape: tuple[int, ...]) -> Stored:
    return Stored(shape, tensor.dtype, lambda: tensor.read().reshape(shape))
