"""What other libraries compute, as the settings in which each departs from our defaults."""

from typing import Any

from .._clip import Clip

_TORCH = {"clip_eps": 1e-6}  # torch.nn.utils.clip_grad_norm_
_KERAS = {"lr": 1e-3, "decay": "decoupled"}
_EPS_BEFORE_CORRECTION = {"bias_correction": "lr", "eps": 1e-7}
_OPTAX_LAMB = {"trust_ratio": "always"}
_RMSPROP_TF = {"alpha": 0.9, "eps_in_root": True, "lr_in_buffer": True}

#: By rule, then by the name that `like=` takes.
DIALECTS: dict[str, dict[str, dict[str, Any]]] = {
    "Lion": {
        "lion-pytorch": {**_TORCH, "caution_floor": 1e-5},
        "timm": _TORCH,
        "optax": {"weight_decay": 1e-3},
        "keras": _KERAS,
    },
    "Lamb": {
        "optax": _OPTAX_LAMB,
        "keras": {**_KERAS, "eps": 1e-7, "trust_ratio": "always"},
        "timm": {"weight_decay": 0.01, "clip": Clip(global_norm=1.0), "trust_ratio": "if_decayed"},
        "flax": {**_OPTAX_LAMB, "ratio_guard": "both"},
    },
    "SGD": {
        "torch": {**_TORCH, "lr": 1e-3},
        "optax": {},
        "keras": {**_KERAS, "lr": 1e-2, "lr_in_buffer": True},
        "tff": {},
    },
    "Yogi": {
        "optax": {"bias_correction": "moments"},
        "tff": {},
    },
    "Adagrad": {
        "torch": {**_TORCH, "initial_accumulator_value": 0.0, "eps": 1e-10, "eps_in_root": False},
        "optax": {},
        "keras": _KERAS,
        "tff": {},
    },
    "Adam": {
        "torch": _TORCH,
        "optax": {},
        "keras": {**_KERAS, **_EPS_BEFORE_CORRECTION},
        "tff": _EPS_BEFORE_CORRECTION,
    },
    "AdamW": {
        "torch": _TORCH,
        "optax": {"weight_decay": 1e-4},
        "keras": {**_KERAS, **_EPS_BEFORE_CORRECTION, "weight_decay": 4e-3},
        "tff": {**_EPS_BEFORE_CORRECTION, "weight_decay": 4e-3},
    },
    "RMSprop": {
        "torch": _TORCH,
        "optax": _RMSPROP_TF,
        "keras": {**_KERAS, **_RMSPROP_TF, "eps": 1e-7},
        "timm": {**_TORCH, **_RMSPROP_TF, "eps": 1e-10, "initial_accumulator_value": 1.0},
        "tff": {"alpha": 0.9, "eps": 1e-7},
    },
}


def dialect(rule: str, like: Any) -> dict[str, Any]:
    """The settings of a dialect, and none for `like=None`."""
    if like is None:
        return {}
    known = DIALECTS.get(rule, {})
    if not isinstance(like, str) or like not in known:
        names = ", ".join(map(repr, known)) or "none"
        raise ValueError(f"{rule} has no dialect like={like!r}; the known ones are {names}")
    return known[like]
