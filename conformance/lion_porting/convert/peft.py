"""The order of a PEFT adapter's tensors, which its folder does not hold.

It is that of the base model, if its configuration is on this machine. Otherwise LoRA's own values
show it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lion_core._util.lazy import Stored

from . import architecture, positions
from .files import Span, read_json
from .positions import Place, Undecided
from .torch_run import Saved
from .torch_tree import Weights

CONFIG = "adapter_config.json"

_PREFIX = "base_model.model."
#: What the tensors of an adapter's type start with, unless it is that type's name.
_PREFIXES = {"ADALORA": "lora_", "LOHA": "hada_", "VERA": "vera_lambda_"}
#: The parts of an adapted layer, in its order.
_PARTS = ["base_layer", "lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B"]
_PARTS += ["lora_magnitude_vector", "hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"]
#: The table of transformers that has each task's classes.
_TASKS = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES",
    "FEATURE_EXTRACTION": "MODEL_MAPPING_NAMES",
}
_MAX_PARAMETERS = 100_000
#: So many of LoRA's ranks are compared.
_RANKS = 8


def in_model(folder: Path, name: str, weights: Weights) -> dict[str, str]:
    """What the model calls each saved tensor. The file leaves out the adapter's `name`."""
    config = read_json(Span.of(folder / CONFIG))
    kind = str(config.get("peft_type"))
    prefix = _PREFIXES.get(kind, f"{kind.lower()}_")
    copied = tuple(config.get("modules_to_save") or ())

    def called(saved: str) -> str:
        parts = saved.split(".")
        for end, part in enumerate(parts, 1):
            if part == "lora_magnitude_vector":
                return ".".join([*parts[:end], name, "weight"])
            if part.startswith(prefix):
                return ".".join([*parts[:end], name, *parts[end:]])
            if end < len(parts) and ".".join(parts[:end]).endswith(copied):
                return ".".join([*parts[:end], "modules_to_save", name, *parts[end:]])
        return saved

    return {saved: called(saved) for saved in weights}


def places(folder: Path, weights: Weights, saved: Sequence[Saved]) -> dict[str, Place]:
    """Where each tensor stands, as far as that is known."""
    layers = {_layer(name) for name in weights}
    order: Iterable[str] = ()
    with suppress(Undecided):
        order = _by_base(read_json(Span.of(folder / CONFIG)), layers) or _by_values(weights, saved)
    ranks: dict[tuple[str, ...], int] = {}
    for name in order:
        parts = tuple(name.split("."))
        for end in range(1, len(parts) + 1):
            ranks.setdefault(parts[:end], len(ranks))

    def place(name: str) -> Place:
        parts = tuple(name.removeprefix(_PREFIX).split("."))
        own = [_PARTS.index(x) if x in _PARTS else x for x in positions.place_of(".".join(parts))]
        return tuple(ranks.get(parts[: at + 1], part) for at, part in enumerate(own))

    return {name: place(name) for name in weights}


def _layer(name: str) -> str:
    """The base model's module that holds or is adapted by this tensor."""
    parts = name.removeprefix(_PREFIX).split(".")
    end = next((at for at, part in enumerate(parts) if part in _PARTS), len(parts) - 1)
    return ".".join(parts[:end])


def _by_base(adapter: Mapping[str, Any], layers: set[str]) -> list[str] | None:
    """Nothing is downloaded. The model must have every layer that the adapter names."""
    with suppress(Undecided):
        config = _base_config(adapter.get("base_model_name_or_path"), adapter.get("revision"))
        architecture.check_installed()
        from transformers.models.auto import modeling_auto

        by_task = getattr(modeling_auto, _TASKS.get(adapter.get("task_type") or "", ""), {})
        own = (adapter.get("auto_mapping") or {}).get("base_model_class")
        classes = [own, by_task.get(config.get("model_type")), *(config.get("architectures") or ())]
        for name in dict.fromkeys(x for x in classes if isinstance(x, str)):
            model = architecture.built(config, name, _MAX_PARAMETERS)
            if layers <= {path for path, _ in model.named_modules(remove_duplicate=False)}:
                return [path for path, _ in model.named_parameters(remove_duplicate=False)]
    return None


def _base_config(base: Any, revision: Any) -> dict[str, Any]:
    with suppress(ImportError, OSError, ValueError):
        if base and (Path(base) / "config.json").is_file():
            return read_json(Span.of(Path(base) / "config.json"))
        from huggingface_hub import try_to_load_from_cache

        if base and isinstance(
            x := try_to_load_from_cache(base, "config.json", None, revision), str
        ):
            return read_json(Span.of(Path(x)))
    raise Undecided("its base model is not on this machine")


def _by_values(weights: Weights, saved: Sequence[Saved]) -> list[str]:
    """LoRA's layers in their order.

    The loss depends only on `B @ A`, so that every gradient has `B.T @ dB == dA @ A.T`. A layer's
    own first moments keep that, the closer the longer the run. And `B` starts at 0, so that early
    on it points against its own moment.
    """
    pairs: dict[Any, dict[str, tuple[Stored, Stored]]] = defaultdict(dict)
    for name, a in weights.items():
        other = re.sub(r"(\.lora_(embedding_)?)A(?=(\.weight)?$)", r"\1B", name)
        if other != name and other in weights:
            pairs[a.shape, weights[other].shape][_layer(name)] = a, weights[other]
    moments = [x.get("exp_avg") or x.get("momentum_buffer") for own in saved for x in own.states]
    found: dict[str, int] = {}
    for shapes, layers in pairs.items():
        held = {
            at: (a, b)
            for at, (a, b) in enumerate(pairwise(moments))
            if a and b and (a.shape, b.shape) == shapes
        }
        if len(held) < len(layers):
            raise Undecided("its optimizer keeps no first moments")
        best, margin = [0], max(0.5, 2 / shapes[0][0])  # Chance does more at a low rank.
        if len(held) > 1:
            best = _paired(_scores([*layers.values()], [*held.values()]), margin)
        found |= {layer: [*held][at] for layer, at in zip(layers, best, strict=True)}
    order = sorted(found, key=found.__getitem__)
    if not (positions.is_walk([*map(positions.place_of, order)]) and _are_alike(order)):
        raise Undecided("its moments fit no order of its layers")
    return order


def _scores(layers: list[tuple[Stored, Stored]], moments: list[tuple[Stored, Stored]]) -> Any:
    """For each layer and each pair of moments, the sum of two cosines that are 0 by chance."""

    def stacked(pairs: list[tuple[Stored, Stored]]) -> tuple[np.ndarray, np.ndarray]:
        a = [np.asarray(a).reshape(a.shape[0], -1)[:_RANKS].astype(float) for a, _ in pairs]
        b = [np.asarray(b).reshape(b.shape[0], -1).T[:_RANKS].astype(float) for _, b in pairs]
        return np.stack(a), np.stack(b)

    def size(x: np.ndarray) -> np.ndarray:
        return np.linalg.norm(x, axis=(-2, -1)) + np.finfo(float).tiny ** 0.25

    (a, b), (da, db) = stacked(layers), stacked(moments)
    if a.shape[1] != b.shape[1] or a.shape[1] < 2:
        raise Undecided("a rank of 1 shows too little")
    left = np.tensordot(b, db, (2, 2)).transpose(0, 2, 1, 3)
    right = np.tensordot(da, a, (2, 2)).transpose(2, 0, 1, 3)
    drift = -np.tensordot(b, np.sign(db), ((1, 2), (1, 2))) / np.outer(size(b), size(np.sign(db)))
    return (left * right).sum((2, 3)) / (size(left) * size(right)) + drift


def _paired(scores: np.ndarray, margin: float) -> list[int]:
    """Each row's column, the highest first. Any exchange of two must lose by a clear margin."""
    rest, columns = scores.copy(), [0] * len(scores)
    for _ in scores:
        row, column = np.unravel_index(rest.argmax(), rest.shape)
        columns[row], rest[row], rest[:, column] = int(column), -np.inf, -np.inf
    square = scores[:, columns]
    own = square.diagonal()
    losses = np.add.outer(own, own) - square - square.T + 2 * np.eye(len(own))
    if not ((own > margin / 2).all() and (losses > margin).all()):
        raise Undecided("its moments do not show which layer is which")
    return columns


def _are_alike(order: list[str]) -> bool:
    """Whether numbered blocks that have the same layers have them in one order."""
    blocks = defaultdict(list)
    for name in order:
        if found := re.fullmatch(r"(.*\.\d+)\.(.*)", name):
            blocks[found[1]].append(found[2])
    return len({*map(tuple, blocks.values())}) == len({*map(frozenset, blocks.values())})
