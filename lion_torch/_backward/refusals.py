"""The optimizers, wrappers and trainers with which no tensor can step early."""

import inspect
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lion_core import Rule
from lion_core._frontend import program_for
from lion_engines.torch.private import is_flattened
from lion_engines.torch.sharding import instances_of, placement

from .._optim.optimizer import Optimizer, unwrapped

CLIP_ADVICE = "lion_core.Clip(norm=...) or Clip(value=...) in the optimizer clips each tensor alone"
_DDP = (
    "DistributedDataParallel, ZeRO, DeepSpeed and FSDP1 average a gradient after it has arrived, "
    "and keep buffers for all of them. torch.distributed.fsdp.fully_shard (FSDP2) works"
)


def check_optimizer(optimizer: Any) -> None:
    kind = type(optimizer)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            "step_in_backward takes an optimizer of lion_torch or lion_torch.optim, "
            f"got {kind.__module__}.{kind.__name__}"
        )
    if inspect.unwrap(kind.step) is not inspect.unwrap(Optimizer.step):
        raise TypeError(f"step_in_backward would bypass {kind.__name__}'s own step method")


def check_rules(rules: Iterable[Rule]) -> None:
    for rule in rules:
        if program_for(rule, "float32").totals:
            raise ValueError(
                f"step_in_backward steps each tensor alone, but this {rule._name} needs all "
                f"gradients for the global norm, or another sum over the model. {CLIP_ADVICE}"
            )


def check_ranks(optimizer: Optimizer, params: Sequence[Tensor]) -> None:
    """A gradient is final on arrival only if its tensor's mesh has every rank."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    optimizer._check_pieces()
    if optimizer._zero() or optimizer._pieces.found or any(map(is_flattened, params)):
        raise RuntimeError(f"step_in_backward needs the model's own parameters: {_DDP}")
    ranks, trained = torch.distributed.get_world_size(), (x for x in params if x.requires_grad)
    if any((found[0].size() if found else 1) < ranks for found in map(placement, trained)):
        raise RuntimeError(
            f"step_in_backward would step a tensor with the gradient of only some of the {ranks} "
            f"ranks: {_DDP}"
        )


def check_not_wrapped(params: Sequence[Tensor]) -> None:
    """For a single rank, which `check_ranks` lets pass. This searches the heap."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    own = set(map(id, params))
    for model in instances_of(torch.nn.parallel.DistributedDataParallel) if is_distributed else ():
        if "reducer" in vars(model) and not own.isdisjoint(map(id, model.parameters())):
            raise RuntimeError(f"step_in_backward cannot step this model: {_DDP}")


def trainer_accumulation(optimizer: Optimizer) -> int | None:
    """The backward passes in a step of the trainer that runs this optimizer, unless that clips.

    A trainer tells its optimizer nothing, so this searches the heap.
    """
    for trainer in _instances("transformers.trainer"):
        if getattr(trainer, "is_in_train", False) and unwrapped(trainer.optimizer) is optimizer:
            _check_unclipped("max_grad_norm", trainer.args.max_grad_norm)
            return trainer.args.gradient_accumulation_steps
    for trainer in _instances("lightning.pytorch", "pytorch_lightning"):
        is_fitting = "state" in vars(trainer) and trainer.training
        if is_fitting and any(unwrapped(x) is optimizer for x in trainer.optimizers):
            _check_unclipped("gradient_clip_val", trainer.gradient_clip_val)
            is_automatic = trainer.lightning_module.automatic_optimization
            return trainer.accumulate_grad_batches if is_automatic else None
    return None


def _instances(*modules: str) -> list[Any]:
    return [x for at in modules if at in sys.modules for x in instances_of(sys.modules[at].Trainer)]


def _check_unclipped(name: str, limit: float | None) -> None:
    if limit and 0 < limit < math.inf:
        raise ValueError(
            f"the Trainer's {name}={limit} clips after the backward pass, when step_in_backward "
            f"has used the gradients. Set {name}=0; {CLIP_ADVICE}"
        )
