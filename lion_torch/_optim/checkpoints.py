"""`torch.distributed.checkpoint`, made to read what `torch.load` would of our optimizers' state.

It fills in a template: it asks the file for the template's keys alone, refuses a file that lacks
one, and casts every tensor to the template's dtype. A file of torch's class or of an earlier
version has other keys, groups and dtypes, so its planner gets a template that fits the file.
Dicts that neither we nor the file have put a setting of ours in stay as they are.
"""

import sys
from collections.abc import Iterable, Mapping
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from .groups import TRAIN_WEIGHTS

#: In the flat form every key must stay, but the planner does not ask for an empty dict.
_ABSENT: dict[str, Any] = {}
_OUR_KEYS = {"rule_id", "rounding", "slot_dtype", "kahan"}
_OUR_RECORDS = {"clip", "schedule", "no_decay"}
#: The entries of a state that torch's class may lack, and that can start anew.
_OPTIONAL = ("step", "carry", TRAIN_WEIGHTS)


def fit_templates() -> None:
    """From now on, if this process uses distributed checkpoints."""
    module = sys.modules.get("torch.distributed.checkpoint.default_planner")
    if module is None or hasattr(set_up := module.DefaultLoadPlanner.set_up_planner, "fits"):
        return

    @wraps(set_up)
    def fitting(self: Any, state_dict: Any, metadata: Any = None, *args: Any, **kwargs: Any) -> Any:
        if paths := getattr(metadata, "planner_data", None):
            known = metadata.state_dict_metadata
            _fit(state_dict, _tree((paths[key], known[key]) for key in paths.keys() & known))
        return set_up(self, state_dict, metadata, *args, **kwargs)

    vars(fitting)["fits"] = True
    module.DefaultLoadPlanner.set_up_planner = fitting


def without_absent(entries: Mapping[str, Any]) -> dict[str, Any]:
    """A group or a state, without the keys that its file did not have."""
    return {key: x for key, x in entries.items() if type(x) is not dict or x != _ABSENT}


def _tree(leaves: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """The file's nest, with a list's items under their indices."""
    tree: dict[Any, Any] = {}
    for (*parents, last), about in leaves:
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = about
    return tree


def _fit(template: Any, file: Any) -> None:
    if not isinstance(file, dict):
        return
    if isinstance(template, list):
        for at, child in enumerate(template):
            _fit(child, file.get(at))
    elif isinstance(template, dict):
        if isinstance(template.get("param_groups"), list):
            _fit_nested(template, file)
        elif any(str(key).startswith("param_groups.") for key in template):
            _fit_flat(template, file)
        else:
            for key, child in template.items():
                _fit(child, file.get(str(key)))


def _fit_nested(template: dict[str, Any], file: dict[Any, Any]) -> None:
    groups, saved = template["param_groups"], file.get("param_groups")
    states = {str(key): x for key, x in template.get("state", {}).items() if isinstance(x, dict)}
    if not isinstance(saved, dict):
        return
    entries = [entry for group in (*groups, *saved.values()) for entry in group.items()]
    if not _is_ours(entries, [name for state in states.values() for name in state]):
        return
    groups[:] = _like(saved, None)
    for key, state in states.items():
        its = file.get("state", {}).get(key, {})
        tensors = (x for x in state.values() if isinstance(x, Tensor) and x.ndim)
        full = max(tensors, key=lambda x: x.numel(), default=None)
        for name in [*state, *_OPTIONAL]:
            if name in its:
                if name not in state and name != "step" and full is not None:
                    state[name] = torch.empty_like(full)
                state[name] = _like(its[name], state.get(name))
            elif name in _OPTIONAL:
                state.pop(name, None)


def _fit_flat(template: dict[str, Any], file: dict[Any, Any]) -> None:
    """Keys are "state.NAME.SLOT" and "param_groups.NAME.SETTING", and torch reads no new one."""
    names = {key: str(key).rpartition(".")[2] for key in template}
    settings = [(names[key], x) for key, x in template.items() if key.startswith("param_groups.")]
    is_ours = _is_ours(settings, [names[key] for key in template if key.startswith("state.")])
    if any(str(key).endswith(f".{TRAIN_WEIGHTS}") and key not in template for key in file):
        raise ValueError(
            "the optimizer was saved in eval mode, and a flattened state_dict loads only the keys "
            "that it has: call get_state_dict, then optimizer.eval(), and then get_state_dict again"
        )
    for key in (key for key in names if key.startswith(("state.", "param_groups."))):
        if key not in file:
            if is_ours and (key.startswith("param_groups.") or names[key] in _OPTIONAL):
                template[key] = dict(_ABSENT)
        elif is_ours or (key.startswith("state.") and _dtype(file[key]) == torch.int8):
            template[key] = _like(file[key], template[key])


def _is_ours(settings: Iterable[tuple[str, Any]], slots: Iterable[str]) -> bool:
    """Of torch's classes, those with "nesterov" keep no count."""
    names = set(slots)
    return any(
        key in _OUR_KEYS
        or (key in _OUR_RECORDS and isinstance(value, dict))
        or (key == "nesterov" and "step" in names and names <= {*_OPTIONAL, "momentum_buffer"})
        for key, value in settings
    )


def _like(saved: Any, old: Any) -> Any:
    """What receives this entry of the file unchanged, placed as the `old` one is."""
    if isinstance(saved, dict):
        if saved.keys() == set(range(len(saved))):
            return [_like(saved[at], None) for at in range(len(saved))]
        olds = old if isinstance(old, dict) else {}
        return {key: _like(child, olds.get(key)) for key, child in saved.items()}
    if (dtype := _dtype(saved)) is None:
        return None  # The planner puts any other object in its place.
    if not isinstance(old, Tensor):
        return torch.empty(saved.size, dtype=dtype, device="cpu")
    if type(old) is Tensor and old.shape != saved.size and old.numel() == saved.size.numel():
        return old.new_empty(saved.size, dtype=dtype)  # torch keeps a factor's axes of length 1.
    return old if old.dtype == dtype else torch.empty_like(old, dtype=dtype)


def _dtype(saved: Any) -> torch.dtype | None:
    return saved.properties.dtype if hasattr(saved, "properties") else None
