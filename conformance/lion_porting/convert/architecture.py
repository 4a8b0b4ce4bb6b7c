"""A Hugging Face model's parameters in their order, from the installed library's own class."""

from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import numpy as np

from lion_core._util.lazy import Stored
from lion_core._util.lists import listed

from .positions import Undecided

#: Entries of a configuration that choose code, or something to download.
_ACTIVE = ("implementation", "auto_map", "quantization_config", "use_pretrained_backbone", "_path")


class Architecture:
    """Raises Undecided if the class is not at hand. It is built on the meta device.

    Attributes:
        parameters: By the model's names, which may not be the saved ones, and in its order.
        rest: The other saved tensors.
        norms: The names of the LayerNorms' parameters.
    """

    def __init__(self, config: dict[str, Any], saved: Mapping[str, Stored]) -> None:
        self._model = built(config, (config.get("architectures") or [""])[0], 100 + 4 * len(saved))
        self._saved, self.rest = saved, dict(saved)
        import torch

        aliases: dict[Any, list[str]] = {}
        for alias, param in self._model.named_parameters(remove_duplicate=False):
            aliases.setdefault(param, []).append(alias)
        self.parameters = {own[0]: self._found(param, own) for param, own in aliases.items()}
        norms = [x for x in self._model.modules() if isinstance(x, torch.nn.LayerNorm)]
        self.norms = {aliases[param][0] for norm in norms for param in norm.parameters()}

    def _found(self, param: Any, aliases: list[str]) -> Stored:
        """Of tied weights, any one is saved."""
        for name in aliases:
            parts = {name: param} if name in self._saved else self._as_saved(name, param)
            held = {key: self._saved[key] for key in parts.keys() & self._saved.keys()}
            if {key: x.shape for key, x in held.items()} == {k: x.shape for k, x in parts.items()}:
                for key in (*held, *aliases):
                    self.rest.pop(key, None)
                first, *others = held.values()
                if not others and all(part is param for part in parts.values()):
                    return first
                shape = tuple(param.shape)
                return Stored(shape, first.dtype, partial(self._joined, name, shape, first.dtype))
        raise Undecided(f"its weights lack {listed(aliases)} of {type(self._model).__name__}")

    def _as_saved(self, name: str, tensor: Any) -> dict[str, Any]:
        """Since version 5, transformers saves some under older names, and some in pieces."""
        if not find_spec("transformers.core_model_loading"):
            return {name: tensor}
        from transformers.core_model_loading import revert_weight_conversion

        try:
            return revert_weight_conversion(self._model, {name: tensor})
        except Exception:  # It is saved joined to another tensor.
            return {name: tensor}

    def _joined(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Saving each element's index shows where it went."""
        import torch

        whole = np.empty(shape, dtype)
        kind = torch.int32 if whole.size < 2**31 else torch.int64
        places = self._as_saved(name, torch.arange(whole.size, dtype=kind).reshape(shape))
        for key, indices in places.items():
            whole.reshape(-1)[indices.numpy()] = np.asarray(self._saved[key])
        return whole


def check_installed() -> None:
    if not (find_spec("transformers") and find_spec("torch")):
        raise Undecided("transformers and torch, which know the order, are not installed")


def built(config: dict[str, Any], name: str, limit: int) -> Any:
    """The class of this name on the meta device, unless it has over `limit` parameters."""
    check_installed()
    import torch
    import transformers
    from torch.nn.modules.module import register_module_parameter_registration_hook

    kind: Any = getattr(transformers, name, None)
    if not isinstance(kind, type) or not issubclass(kind, transformers.PreTrainedModel):
        raise Undecided(f"the installed transformers has no {name!r}, which would give the order")
    budget = iter(range(limit))

    def count(*_: Any) -> None:
        if next(budget, None) is None:
            raise ValueError("it has more layers than were saved")

    try:
        with (
            patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
            register_module_parameter_registration_hook(count),
            torch.device("meta"),
        ):
            return kind(kind.config_class.from_dict(_passive(config)))  # type: ignore[attr-defined]
    except Exception as error:
        raise Undecided(f"{name} cannot be built from config.json ({error})") from None


def _passive(config: Any) -> Any:
    if isinstance(config, list):
        return list(map(_passive, config))
    if not isinstance(config, dict):
        return config
    kept = (key for key in config if not key.startswith("_") and not key.endswith(_ACTIVE))
    return {key: _passive(config[key]) for key in kept}
