"""The optimizer in a Keras file: its variables, and its config from the file or from the user."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lion_conformance._common.targets.text import optimizer_from
from lion_core._util.lazy import Stored
from lion_core._util.lists import listed

from ..snapshot import LossScale
from .keras_layers import children, optimizer_groups, own_arrays

_EXAMPLE = "keras.optimizers.Adam(learning_rate=..., beta_2=...)"


class Saved(NamedTuple):
    """`about` is the optimizer as Keras serializes it, and `state` its variables in order.

    Attributes:
        marks: Ours save each trained weight's checksum of its path, and a few of its values.
    """

    about: Mapping[str, Any]
    state: list[Stored]
    marks: np.ndarray | None
    loss_scale: LossScale | None = None


def read(path: Path, root: Any, config: Mapping[str, Any], given: str | None) -> Saved:
    """`given` is an optimizer's call, after "KEY=" if it is to choose one of several."""
    groups = optimizer_groups(root)
    if not groups:
        has_config = (config.get("compile_config") or {}).get("optimizer")
        cause = "only its config was saved" if has_config else "the model was not compiled with one"
        raise ValueError(f"it holds no optimizer's state: {cause}")
    states = {key: own_arrays(path, group) for key, group in groups.items()}
    # A model with a `compile` of its own still has the default optimizer, which is never built.
    used = [key for key, state in states.items() if len(state) > 2 or np.any(state[0])]
    if not used:
        raise ValueError("its optimizer was never built, so it has no state: it took no step")
    chosen = re.fullmatch(r"([\w/]+) *= *(.*)", given or "", re.DOTALL)
    key, call = chosen.groups() if chosen else (None, given)
    if key not in states and "optimizer" in used:  # An inner model's is from its own training.
        used = [x for x in used if not x.endswith("/optimizer")]
    keys = [x for x in used if x == key] if key in states or len(used) > 1 else used
    if len(keys) != 1:
        raise ValueError(
            f"it holds the optimizers {listed(used)}, and a snapshot has one. "
            f'Give --optimizer (optimizer=): "{used[0]}={_EXAMPLE}"'
        )
    about = (config.get("compile_config") or {}).get("optimizer") if keys == ["optimizer"] else None
    if call or isinstance(about, str):
        about = _serialized(call or about)
    if not isinstance(about, dict):
        raise ValueError(
            f"it holds the state of {keys[0]!r} without its config, which Keras saves only in a "
            ".keras file, for an optimizer that its own compile was given. "
            f'Give --optimizer (optimizer=): "{_EXAMPLE}"'
        )
    state, inner = states[keys[0]], children(groups[keys[0]]).get("inner_optimizer")
    settings, about = about["config"], about["config"].get("inner_optimizer", about)
    if inner is None:
        return Saved(about, state, _marks(groups[keys[0]]))
    own = own_arrays(path, inner)
    stamps = [at for at, x in enumerate(state) if x.shape == own[0].shape == (2,)]
    first = stamps[0] if stamps else len(state) - len(own)  # In eval mode, ours saves more.
    steps, scale = (np.asarray(x).item() for x in state[:first][-2:])
    # `compile` adds a LossScaleOptimizer with the default interval, which no config then shows.
    interval = settings.get("dynamic_growth_steps", None if call else 2000)
    return Saved(about, own, _marks(inner), LossScale(scale, steps, interval, 2.0, 0.5))


def _marks(group: Any) -> np.ndarray | None:
    found = children(group).get("trained")
    return None if found is None or found.size > 2**24 else np.asarray(found)


def _serialized(text: Any) -> dict[str, Any]:
    """From a call, or from a name as `compile` takes it."""
    import keras

    try:
        optimizer = keras.optimizers.get(text) if text.isidentifier() else optimizer_from(text)()
    except TypeError:  # Another framework's wants its parameters or its lr.
        optimizer = None
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise ValueError(
            f"for a Keras model, --optimizer is a call such as {_EXAMPLE}, got {text!r}"
        )
    return keras.optimizers.serialize(optimizer)


def built(about: Mapping[str, Any], **changes: Any) -> Any:
    """One of Keras's or ours. Keras would import what a config names, so it gets no such entry."""
    import keras

    module, name = about.get("module") or "", about["class_name"]
    package = module.partition(".")[0]
    kind = getattr(keras.optimizers, name, None) if package == "keras" else None
    if package == "lion_tf":
        import lion_tf.optimizers  # noqa: F401  # It registers our classes.

        kind = keras.saving.get_registered_object(about["registered_name"])
    if not isinstance(kind, type) or not issubclass(kind, keras.optimizers.Optimizer):
        raise ValueError(
            f"its optimizer {module}.{name} is not one whose formula is known. If it computes "
            f'what one of Keras\'s does, give --optimizer (optimizer=): "{_EXAMPLE}"'
        )
    settings = {**about["config"], **changes}
    if isinstance(settings["learning_rate"], dict):
        settings["learning_rate"] = keras.optimizers.schedules.PolynomialDecay(1.0, 1, 1.0)
    settings.pop("exclusions", None)
    return kind.from_config(settings)  # type: ignore[attr-defined]
