"""A checkpoint of DeepSpeed, whose ZeRO cuts flat float32 weights and slots into a file a rank."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from lion_core._util.lazy import Stored
from lion_core._util.lists import listed

from ..libraries.torch.rules import Group, plain
from ..schedules import from_deepspeed
from ..snapshot import LossScale, Run
from . import torch_file, torch_run, torch_tree
from .files import Span
from .given import Given
from .torch_run import Loop, Saved
from .torch_tree import Weights

Shape = tuple[int, ...]
#: A tensor's runs of elements in the flat ones: the rank, the start and the length of each.
_Pieces = list[tuple[int, int, int]]
#: A tensor's name and shape, the number of the flat tensor that has it, and where it is in that.
_Located = tuple[str, Shape, int, _Pieces]
#: From the optimizer's groups, the class that a trainer says it has.
_Hint = Callable[[list[Group]], str | None]

_MODELS = "*mp_rank_*_model_states.pt"


def step_in(folder: Path) -> Path | None:
    """The folder of one step: this one, or the one that its file "latest" names."""
    if (folder / "latest").is_file():
        folder = folder / Path(Span.of(folder / "latest").bytes(1).decode().strip()).name
    elif len(steps := {x.parent for x in folder.glob(f"global_step*/{_MODELS}")}) == 1:
        folder = steps.pop()
    return folder if any(folder.glob(_MODELS)) else None


def read(folder: Path, given: Given) -> Run:
    weights, saved, loop = load(folder, given)
    return torch_run.assembled(weights, saved, given, loop)


def load(
    folder: Path, given: Given, hint_of: _Hint = lambda _: None
) -> tuple[Weights, list[Saved], Loop]:
    """The weights are the float32 ones that the optimizer trains."""
    if given.weights is not None:
        raise ValueError("--weights has no meaning for a checkpoint of DeepSpeed")
    step = step_in(folder) or folder
    if other := [x.name for x in step.glob("*_states.pt") if not _is_data_parallel(x.name)]:
        raise ValueError(f"tensor, pipeline and expert parallelism are not read: {listed(other)}")
    models = _by_rank(step, _MODELS)
    engine, ranks = (
        models[0],
        [x["optimizer_state_dict"] for x in _by_rank(step, "*_optim_states.pt")],
    )
    weights, optimizer = _module(engine), torch_tree.as_optimizer(engine["optimizer"])
    if not isinstance(engine["ds_config"], dict):  # It was given as a path.
        engine["ds_config"] = {}
    if ranks or engine.get("param_shapes"):
        weights, optimizer = _gathered(weights, models, ranks)
    if optimizer is None:
        cause = "16-bit training without ZeRO is not read" if engine["optimizer"] else "it has none"
        raise ValueError(f"it holds no optimizer's state_dict: {cause}")
    hint = hint_of(plain(optimizer["param_groups"]))
    name = given.optimizer or _adam(engine, optimizer["param_groups"][0], hint)
    limit = _clip(engine, ranks)
    saved = torch_run.clipped(torch_run.groups_of(optimizer, name, hint), limit)
    return weights, saved, _loop(engine, ranks)._replace(shows_clip=limit is not None)


def _is_data_parallel(name: str) -> bool:
    return bool(
        re.fullmatch(r"((bf16_)?zero_pp_rank_\d+_)?mp_rank_00_(model|optim)_states.pt", name)
    )


def _by_rank(step: Path, pattern: str) -> list[Any]:
    found = {int(re.findall(r"\d+", x.name.removeprefix("bf16"))[0]): x for x in step.glob(pattern)}
    if missing := [str(rank) for rank in range(len(found)) if rank not in found]:
        raise ValueError(f"it lacks the file {pattern} of rank {missing[0]}")
    return [torch_file.load(found[rank]) for rank in range(len(found))]


def _module(engine: Mapping[str, Any]) -> Weights:
    """A tied tensor goes by its first name. Under ZeRO-3 only the buffers have values here."""
    tied = engine.get("shared_params") or {}
    return {n: x for n, x in engine["module"].items() if isinstance(x, Stored) and n not in tied}


def _gathered(
    weights: Weights, models: Sequence[Any], ranks: Sequence[Any]
) -> tuple[Weights, Mapping[str, Any]]:
    """Whole weights, and the state_dict of an optimizer of those, by their names."""
    engine, counts = models[0], ranks[0]["partition_count"] if ranks else models[0]["dp_world_size"]
    if {*(counts if isinstance(counts, list) else [counts])} != {len(ranks)}:
        raise ValueError(f"it has the optimizer files of {len(ranks)} ranks, but ran on {counts}")
    is_third = "fp32_flat_groups" in ranks[0]
    inner = [x["optimizer_state_dict" if is_third else "base_optimizer_state"] for x in ranks]
    if not isinstance(inner[0], dict):
        raise ValueError("it was saved with elastic_checkpoint, which leaves out the settings")
    masters = [
        x["fp32_flat_groups" if is_third else "single_partition_of_fp32_groups"] for x in ranks
    ]
    groups, weights, state = inner[0]["param_groups"], dict(weights), {}
    located = _in_stage_3(engine, masters) if is_third else _in_stage_2(engine, ranks, masters)
    keys = [key for group in groups for key in group["params"]]
    owners = [at for at, group in enumerate(groups) for _ in group["params"]]
    if len(keys) != len(masters[0]):
        raise ValueError(f"its optimizer has {len(keys)} flat tensors, of {len(masters[0])}")
    names: list[list[str]] = [[] for _ in groups]
    for name, shape, flat, pieces in located:
        names[owners[flat]].append(name)
        weights[name] = _joined([own[flat] for own in masters], pieces, shape)
        held = [own["state"].get(keys[flat], {}) for own in inner]
        state[name] = {
            slot: _joined([own[slot] for own in held], pieces, shape) if _is_flat(slot, x) else x
            for slot, x in held[0].items()
        }
    for name, shape in (engine.get("frozen_param_shapes") or {}).items() if is_third else ():
        if len(models) != len(ranks):
            raise ValueError(f"it has the model files of {len(models)} ranks, of {len(ranks)}")
        parts = [own["frozen_param_fragments"][name] for own in models]
        weights[name] = _joined(parts, _spread(0, math.prod(shape), len(parts)), tuple(shape))
    groups = [{**group, "params": own} for group, own in zip(groups, names, strict=True)]
    return weights, {"state": state, "param_groups": [x for x in groups if x["params"]]}


def _is_flat(slot: str, value: Any) -> bool:
    return slot != "step" and isinstance(value, Stored) and value.shape != ()


def _in_stage_2(engine: Any, ranks: Sequence[Any], masters: Sequence[Any]) -> Iterator[_Located]:
    """Stages 1 and 2 join a group's tensors, and give each rank one run of that.

    The order is that of "param_shapes": "param_slice_mappings" ignores `round_robin_gradients`.
    """
    for flat, shapes in enumerate(engine["param_shapes"]):
        bounds = [0, *accumulate(own[flat].shape[0] for own in masters)]
        gaps = ranks[0].get("param_alignment_paddings")
        start = 0
        for at, (name, shape) in enumerate(shapes.items()):
            end = start + math.prod(shape)
            cuts = [min(max(bound, start), end) for bound in bounds]
            pieces = [(r, cuts[r] - bounds[r], cuts[r + 1] - cuts[r]) for r in range(len(ranks))]
            yield name, tuple(shape), flat, pieces
            start = end + (gaps[flat][at] if gaps else 0)
        if not 0 <= bounds[-1] - start < 4 * len(ranks):
            raise ValueError(f"its ranks hold {bounds[-1]} elements of a group that has {start}")


def _in_stage_3(engine: Any, masters: Sequence[Any]) -> Iterator[_Located]:
    """Stage 3 cuts each tensor evenly, and joins a rank's pieces into one tensor a sub-group."""
    for flat, shapes in enumerate(engine["param_shapes"]):
        start = 0
        for name, shape in shapes.items():
            yield name, tuple(shape), flat, _spread(start, math.prod(shape), len(masters))
            start += -(-math.prod(shape) // len(masters))
        if any(own[flat].shape != (start,) for own in masters):
            raise ValueError(f"its ranks do not each hold the {start} elements of a sub-group")


def _spread(start: int, size: int, ranks: int) -> _Pieces:
    each = -(-size // ranks)
    return [(rank, start, min(each, max(size - rank * each, 0))) for rank in range(ranks)]


def _joined(flat: Sequence[Any], pieces: _Pieces, shape: Shape) -> Stored:
    parts = [flat[rank].elements(start, size) for rank, start, size in pieces if size]
    if sum(part.shape[0] for part in parts) != math.prod(shape):
        raise ValueError(f"its ranks hold only part of a tensor of shape {shape}")
    return Stored(shape, flat[0].dtype, partial(_filled, parts, shape, flat[0].dtype))


def _filled(parts: Sequence[Stored], shape: Shape, dtype: np.dtype) -> np.ndarray:
    whole = np.empty(math.prod(shape), dtype)
    for part, end in zip(parts, accumulate(x.shape[0] for x in parts), strict=True):
        whole[end - part.shape[0] : end] = part.read()
    return whole.reshape(shape)


def _is_recent(engine: Mapping[str, Any]) -> bool:
    return [int(x) for x in re.findall(r"\d+", engine["ds_version"])[:2]] >= [0, 20]


def _adam(engine: Mapping[str, Any], group: Mapping[str, Any], hint: str | None) -> str | None:
    """DeepSpeed's own Adams keep no setting that says how they decay. Its configuration may."""
    if not isinstance(group.get("bias_correction"), bool) or "max_grad_norm" in group:
        return None
    about = engine["ds_config"].get("optimizer") or {}
    kind, is_decoupled = about.get("type", "").lower(), about.get("params", {}).get("adam_w_mode")
    if kind == "adam" and is_decoupled is False:
        return "torch.optim.Adam"
    # Older versions take that option out of the configuration as they read it.
    if kind == "adamw" or (kind == "adam" and (is_decoupled or _is_recent(engine))):
        return "torch.optim.AdamW"
    return None if kind else hint


def _clip(engine: Mapping[str, Any], ranks: Sequence[Any]) -> float | None:
    """None if it is not known: the default is not the same in every version."""
    if ranks and "clip_grad" in ranks[0]:
        return ranks[0]["clip_grad"]
    config = engine["ds_config"]
    return config.get("gradient_clipping", 1.0 if config and _is_recent(engine) else None)


def _loop(engine: Mapping[str, Any], ranks: Sequence[Any]) -> Loop:
    """Lightning keeps the scheduler among its own entries."""
    own = {key: engine.get(key) for key in ("lr_scheduler", "lr_schedulers")}
    updates = engine["global_steps"] - engine["skipped_steps"]
    loop = torch_run.loop_in(torch_tree.dicts(own))._replace(updates=updates)
    if "last_batch_iteration" in (own["lr_scheduler"] or {}):
        steps, about = engine["lr_scheduler"]["last_batch_iteration"] + 1, engine["ds_config"]
        loop = Loop({"last_epoch": steps}, partial(from_deepspeed, about, steps), updates)
    scaler = ranks[0].get("loss_scaler") if ranks else None
    return loop._replace(loss_scale=scaler and _loss_scale(plain(scaler.state)))


def _loss_scale(scaler: Mapping[str, Any]) -> LossScale | None:
    if "scale_window" not in scaler:
        constant = LossScale(scaler["cur_scale"], growth_factor=1.0, backoff_factor=1.0)
        return None if constant.scale == 1 else constant
    window, factor = scaler["scale_window"], scaler["scale_factor"]
    finite = (scaler["cur_iter"] - scaler["last_overflow_iter"] - 1) % window
    return LossScale(scaler["cur_scale"], finite, window, factor, 1 / factor)
