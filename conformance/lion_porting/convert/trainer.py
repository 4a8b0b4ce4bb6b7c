"""The folder that Hugging Face's Trainer saves: alone, under FSDP or under DeepSpeed."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ..libraries.torch import codec
from ..libraries.torch.rules import Group, plain
from ..schedules import from_trainer
from ..snapshot import Run, Scheduled
from . import deepspeed, distributed, peft, positions, torch_file, torch_run, torch_tree
from .architecture import Architecture
from .files import Span, read_json
from .given import Given
from .pickles import Inert
from .torch_run import Loop, Namer, Saved
from .torch_tree import Weights

FILES = ("optimizer.pt", "scheduler.pt", "trainer_state.json", "training_args.bin")

#: FSDP's own come first, since they have the names that its optimizer has.
_WEIGHTS = ("pytorch_model_fsdp.bin", "pytorch_model_fsdp_0", "model.safetensors")
_MORE_WEIGHTS = ("adapter_model.safetensors", "pytorch_model.bin", "adapter_model.bin")
_OPTIMIZERS = ("optimizer.pt", "optimizer.bin", "optimizer_0")
#: The values of `optim` whose classes compute AdamW, and whose keys do not show that.
_ADAMW = ("adamw_torch_8bit", "adamw_torch_4bit", "adamw_apex_fused")
#: The names that the Trainer puts into its second group, which has no decay.
_UNDECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


def read(folder: Path, given: Given) -> Run:
    by_deepspeed = deepspeed.step_in(folder)
    is_sharded = (folder / "optimizer_0").exists()  # Then the Trainer does not save its arguments.
    needed = FILES[2:] if by_deepspeed else FILES[1:3] if is_sharded else FILES[1:]
    missing = [name for name in needed if not (folder / name).exists()]
    file = next((folder / name for name in _OPTIMIZERS if (folder / name).exists()), None)
    if missing := ["optimizer.pt"] * (not file and not by_deepspeed) + missing:
        raise ValueError(
            f"it lacks {' and '.join(missing)}: the save was not finished, or was of the model only"
        )
    args = _arguments(folder) if (folder / "training_args.bin").exists() else {}
    hint = "torch.optim.AdamW" if args.get("optim", "").startswith("adamw_torch") else None
    if by_deepspeed or not file:
        return _under_deepspeed(folder, given, args, hint)

    optimizer = _optimizer(file)
    is_own = bool(args) and _is_own(args, plain(optimizer["param_groups"]))
    name = given.optimizer or ("torch.optim.AdamW" if is_own and args["optim"] in _ADAMW else None)
    saved = torch_run.groups_of(optimizer, name, hint if is_own else None)
    saved = torch_run.clipped(saved, args.get("max_grad_norm"))
    home = _adapter_in(folder) or folder
    weights = (
        torch_tree.weights_in(Path(given.weights)) if given.weights else _weights(folder, home)
    )
    if file.name != "optimizer.pt":
        weights, namer = _under_fsdp(weights, saved), None
    elif (home / peft.CONFIG).exists():
        weights, namer = _adapter(home, "default" if home == folder else home.name, weights, saved)
    else:
        weights, namer = _whole(folder, weights)
    given = given._replace(order="model") if is_own else given
    loop = _loop(folder, args, is_own, torch_run.loop_in({})._replace(shows_clip=bool(args)))
    return torch_run.assembled(weights, saved, given, loop, namer)


def _under_deepspeed(folder: Path, given: Given, args: Mapping[str, Any], hint: str | None) -> Run:
    def is_own(groups: list[Group]) -> bool:
        """DeepSpeed leaves out an empty group."""
        return _is_own(args, groups if groups[1:] else [*groups, {**groups[0], "weight_decay": 0}])

    weights, saved, loop = deepspeed.load(folder, given, lambda x: hint if is_own(x) else None)
    loop = _loop(folder, args, is_own([each.group for each in saved]), loop)
    return torch_run.assembled(weights, saved, given, loop)


def _arguments(folder: Path) -> dict[str, Any]:
    """An enum is pickled by its value or its name."""
    args = dict(torch_file.load(folder / "training_args.bin").state)
    for key in ("optim", "lr_scheduler_type"):
        args[key] = str(args[key].args[-1] if isinstance(args[key], Inert) else args[key]).lower()
    return args


def _is_own(args: Mapping[str, Any], groups: list[Group]) -> bool:
    """Whether the Trainer made these groups from its arguments. A user's own may have any order."""
    betas = args["adam_beta1"], args["adam_beta2"]
    is_adam = args["optim"].startswith("adam")
    return [group.get("weight_decay") for group in groups] == [args["weight_decay"], 0] and all(
        math.isclose(
            x.get("initial_lr", args["learning_rate"]), args["learning_rate"], rel_tol=1e-6
        )
        and (not is_adam or tuple(x.get("betas", ())) == betas)
        for x in groups
    )


def _optimizer(path: Path) -> Mapping[str, Any]:
    tree = distributed.load(path)["optimizer"] if path.is_dir() else torch_file.load(path)
    if (optimizer := torch_tree.as_optimizer(tree)) is None:
        raise ValueError(f"{path.name} holds no optimizer's state_dict")
    return optimizer


def _adapter_in(folder: Path) -> Path | None:
    """One that is not called "default" has a folder of its own."""
    found = [*folder.glob(peft.CONFIG), *folder.glob(f"*/{peft.CONFIG}")]
    return found[0].parent if len(found) == 1 or (folder / peft.CONFIG).exists() else None


def _weights(folder: Path, home: Path) -> Weights:
    for path in [*(folder / x for x in _WEIGHTS), *(home / x for x in _MORE_WEIGHTS)]:
        if (index := path.with_name(f"{path.name}.index.json")).exists():
            shards = dict.fromkeys(read_json(Span.of(index))["weight_map"].values())
            parts = [torch_tree.weights_in(path.with_name(Path(shard).name)) for shard in shards]
            return torch_tree.Unordered({name: x for part in parts for name, x in part.items()})
        if path.is_dir():
            return torch_tree.weights(torch_tree.dicts(distributed.load(path)), None)
        if path.exists():
            return torch_tree.weights_in(path)
    raise ValueError(f"it has no weights: none of {', '.join((*_WEIGHTS, *_MORE_WEIGHTS))}")


def _under_fsdp(weights: Weights, saved: list[Saved]) -> Weights:
    """The state is stored by the model's names, which an adapter's weights do not have."""
    own = [name for each in saved for name in each.group["params"] if isinstance(name, str)]
    names = dict(zip(positions.spelled(own, weights), own, strict=True))
    return torch_tree.Unordered({names.get(name, name): x for name, x in weights.items()})


def _adapter(
    folder: Path, name: str, weights: Weights, saved: list[Saved]
) -> tuple[Weights, Namer]:
    names = peft.in_model(folder, name, weights)

    def namer(groups: list[positions.Group]) -> list[list[str]]:
        # PEFT also saves an embedding that it adapts, which is frozen.
        shapes = torch_tree.trainable(weights)
        shapes = {n: x for n, x in shapes.items() if not n.endswith(".base_layer.weight")}
        places, undecayed = peft.places(folder, weights, saved), _undecayed(shapes)
        found = positions.by_places(shapes, places, groups, undecayed)
        return [[names[each] for each in group] for group in found]

    return {names[each]: tensor for each, tensor in weights.items()}, namer


def _whole(folder: Path, weights: Weights) -> tuple[Weights, Namer]:
    """safetensors sorts the weights by name, so their order has to come from elsewhere."""
    why = ""
    if (folder / "config.json").exists():
        try:
            model = Architecture(read_json(Span.of(folder / "config.json")), weights)
        except positions.Undecided as error:
            why = f" ({error})"
        else:
            own = {name: x.shape for name, x in model.parameters.items()}
            spared = model.norms | _undecayed(own)
            return model.parameters | model.rest, partial(positions.in_order, own, undecayed=spared)

    def namer(groups: list[positions.Group]) -> list[list[str]]:
        try:
            return torch_run.in_saved_order(weights, groups, _undecayed(weights))
        except positions.Undecided as error:
            raise positions.Undecided(f"{error}{why}") from None

    return weights, namer


def _undecayed(names: Iterable[str]) -> set[str]:
    return set(filter(_UNDECAYED.search, names))


def _loop(folder: Path, args: Mapping[str, Any], is_own: bool, loop: Loop) -> Loop:
    """The Trainer steps its scheduler once for each update that is not skipped."""
    state = read_json(Span.of(folder / "trainer_state.json"))
    if (folder / "scheduler.pt").exists():
        own = torch_run.loop_in({"": torch_file.load(folder / "scheduler.pt")})
        loop = loop._replace(scheduler=own.scheduler, schedule_of=own.schedule_of)
    if (folder / "scaler.pt").exists() and (scaler := torch_file.load(folder / "scaler.pt")):
        loop = loop._replace(loss_scale=codec.loss_scale_of(scaler))
    if not loop.scheduler or "lr_lambdas" not in loop.scheduler:
        return loop._replace(updates=state["global_step"])
    scheduler = plain(loop.scheduler)

    def schedule_of(group: Group) -> Scheduled:
        return group["initial_lr"], from_trainer(args, state, scheduler, is_own)

    return loop._replace(schedule_of=schedule_of, updates=scheduler["last_epoch"])
