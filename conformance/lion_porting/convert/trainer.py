"""The folder that Hugging Face's Trainer saves."""

import math
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lion_core import Clip

from ..libraries.torch.rules import Group
from ..schedules import from_torch, from_transformers
from ..snapshot import Run, Scheduled, with_torch_clip
from . import positions, torch_file, torch_run
from .architecture import Architecture
from .files import Span, read_json
from .given import Given
from .pickles import Inert
from .torch_run import Weights

FILES = ("optimizer.pt", "scheduler.pt", "trainer_state.json", "training_args.bin")

_WEIGHTS = ("model.safetensors", "adapter_model.safetensors", "pytorch_model.bin")
#: The names that the Trainer puts into its second group, which has no decay.
_UNDECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


def read(folder: Path, given: Given) -> Run:
    if missing := [name for name in FILES if not (folder / name).exists()]:
        raise ValueError(
            f"it lacks {' and '.join(missing)}: the save was not finished, or was of the model only"
        )
    args = torch_file.load(folder / "training_args.bin").state
    state = read_json(Span.of(folder / "trainer_state.json"))
    scheduler = torch_file.load(folder / "scheduler.pt")
    optimizer = torch_run.as_optimizer(torch_file.load(folder / "optimizer.pt"))
    if optimizer is None:
        raise ValueError("optimizer.pt holds no optimizer's state_dict")
    is_adamw = _value(args["optim"]).startswith("adamw_torch")
    saved = torch_run.groups_of(optimizer, given.optimizer, "torch.optim.AdamW" * is_adamw)
    if (limit := args["max_grad_norm"]) and limit > 0 and math.isfinite(limit):
        clip = Clip(global_norm=limit)
        saved = [each._replace(rule=with_torch_clip(each.rule, clip)) for each in saved]
    weights = torch_run.weights_in(Path(given.weights)) if given.weights else _weights(folder)
    weights, namer = _named(folder, weights)
    return torch_run.assembled(
        weights,
        saved,
        given,
        namer,
        scheduler,
        partial(_schedule, args, state["max_steps"], scheduler),
        state["global_step"],
    )


def _weights(folder: Path) -> Weights:
    for name in _WEIGHTS:
        if (index := folder / f"{name}.index.json").exists():
            shards = dict.fromkeys(read_json(Span.of(index))["weight_map"].values())
            parts = [torch_run.weights_in(folder / Path(shard).name) for shard in shards]
            return {name: tensor for part in parts for name, tensor in part.items()}
        if (folder / name).exists():
            return torch_run.weights_in(folder / name)
    raise ValueError(f"it has no weights: none of {', '.join(_WEIGHTS)}")


def _named(folder: Path, weights: Weights) -> tuple[Weights, torch_run.Namer]:
    """safetensors sorts the weights by name, so their order has to come from elsewhere."""
    if not (folder / "config.json").exists():
        return weights, partial(_by_place, weights, "")
    try:
        model = Architecture(read_json(Span.of(folder / "config.json")), weights)
    except positions.Undecided as error:
        return weights, partial(_by_place, weights, f" ({error})")
    own = {name: x.shape for name, x in model.parameters.items()}
    undecayed = model.norms | set(filter(_UNDECAYED.search, own))
    return model.parameters | model.rest, partial(positions.in_order, own, undecayed=undecayed)


def _by_place(weights: Weights, why: str, shapes: list[positions.Group]) -> list[list[str]]:
    own = torch_run.trainable(weights)
    undecayed = set(filter(_UNDECAYED.search, own))
    holders = [set(group) for group in shapes]

    def group_of(name: str) -> int:
        fitting = [at for at, held in enumerate(holders) if own[name] in held]
        return fitting[0] if len(fitting) == 1 else int(name in undecayed and len(shapes) == 2)

    places = {n: tuple(int(x) if x.isdecimal() else x for x in n.split(".")) for n in own}
    try:
        return [
            positions.by_place({n: own[n] for n in own if group_of(n) == at}, places, group)
            for at, group in enumerate(shapes)
        ]
    except positions.Undecided as error:
        raise positions.Undecided(f"{error}{why}") from None


def _schedule(args: Mapping[str, Any], total: int, scheduler: Any, group: Group) -> Scheduled:
    if "lr_lambdas" not in scheduler:
        return from_torch(scheduler, group)
    warmup = args["warmup_steps"] or args.get("warmup_ratio") or 0
    warmup = int(warmup) if warmup >= 1 else math.ceil(total * warmup)
    kind, more = _value(args["lr_scheduler_type"]), args.get("lr_scheduler_kwargs") or {}
    _, schedule = from_transformers(kind, args["learning_rate"], warmup, total, more)
    return group["initial_lr"], schedule


def _value(member: Any) -> str:
    """Of an enum, which is pickled by its value or its name."""
    return str(member.args[-1] if isinstance(member, Inert) else member).lower()
