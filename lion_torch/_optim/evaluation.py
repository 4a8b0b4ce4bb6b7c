"""`eval` and `train`, for the optimizers of rules that have `evaluate`.

No formula leads back from the weights to evaluate bit for bit. So eval mode, and only that, keeps
a copy of the training weights in each tensor's state, and saves it with the rest.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from lion_core import Rule
from lion_engines.torch.checks import Entry, State
from lion_engines.torch.modes import Choice
from lion_engines.torch.plan import plan
from lion_engines.torch.private import reshard_modules, sync_parameters
from lion_engines.torch.sharding import placed_like, placement
from lion_engines.torch.state import completed
from lion_engines.torch.step import Work, take_step

from . import groups as _groups
from . import masters
from .base import RuleOptimizer
from .groups import TRAIN_MODE, TRAIN_WEIGHTS, Group

_UNREACHABLE = (
    "{} has replaced the parameters with copies, so eval() could not give the model the weights to "
    "evaluate. Shard with FSDP, ZeroRedundancyOptimizer, or DeepSpeed's ZeRO without NVMe offload"
)


class Evaluating(RuleOptimizer):
    """It starts in train mode. Under sharding, every rank must switch."""

    #: The groups as `eval` found them, since a scheduler may go on in eval mode.
    _evaluated_with: list[Group] | None = None
    _wrapper: Callable[[], Any] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _serve_trainer()
        if zero := self._zero():
            zero.eval, zero.train = self.eval, self.train

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._evaluated_with = None

    def eval(self) -> None:
        """Give the model the weights to evaluate and ship. A second call changes nothing."""
        if not self._is_training():
            return
        if self._backward:
            self._backward.check_between_steps("half of a step cannot be evaluated")
        self._adopt_groups()
        swaps = list(self._swaps(self.param_groups))
        with torch.inference_mode(False), torch.no_grad():
            copies = [param.clone() for param, _, _ in swaps]
            self._set_mode(False)
            self._evaluated_with = [dict(group) for group in self.param_groups]
            for (_, state, _), weights in zip(swaps, copies, strict=True):
                state[TRAIN_WEIGHTS] = weights
            for _, state, swap in swaps:
                swap("evaluate", state[TRAIN_WEIGHTS])
        self._spread()

    def train(self) -> None:
        """Give the model its training weights back, bit for bit, but undo no edit or load."""
        _serve_trainer()
        if self._is_training():
            return
        with torch.inference_mode(False), torch.no_grad():
            for param, state, swap in self._swaps(self._evaluated_with or self.param_groups):
                if (kept := state.get(TRAIN_WEIGHTS)) is None:
                    swap("invert_evaluate", torch.empty_like(param))
                else:  # A loader may have left it whole.
                    is_alike = (placement(kept), kept.device) == (placement(param), param.device)
                    swap("restore", kept if is_alike else placed_like(kept, param))
        for state in self.state.values():
            if isinstance(state, dict):
                state.pop(TRAIN_WEIGHTS, None)
        self._set_mode(True)
        self._evaluated_with = None
        self._spread()

    def _is_training(self) -> bool:
        return all(group.get(TRAIN_MODE, True) for group in self.param_groups)

    def _set_mode(self, is_training: bool) -> None:
        for group in (*self.param_groups, *(self._zero() or self).param_groups):
            group[TRAIN_MODE] = is_training

    def _completed(self, given: Group) -> Group:
        return super()._completed(given) | {TRAIN_MODE: self._is_training()}

    def _begin_step(self, traced: bool) -> bool:
        if not (self._is_training() or self._is_dummy_step()):
            raise RuntimeError(
                "the optimizer is in eval mode, so the gradients are those of the weights to "
                "evaluate: call optimizer.train() before the forward pass"
            )
        return super()._begin_step(traced)

    def _check_pieces(self) -> None:
        super()._check_pieces()
        if self._deepspeed() is None and self._pieces.found:
            raise ValueError(_UNREACHABLE.format("a wrapper"))

    def _deepspeed(self) -> Any:
        """Its wrapper, if any. Looking takes a while, and none comes after the first step."""
        if self._wrapper is None:
            if (found := masters.wrapper_of(self)) is not None and not masters.can_spread(found):
                raise ValueError(_UNREACHABLE.format(f"DeepSpeed's {type(found).__name__}"))
            if not self.state:
                return found
            self._wrapper = (lambda: None) if found is None else weakref.ref(found)
        return self._wrapper()

    def _swaps(self, groups: list[Group]) -> Iterator[tuple[Tensor, State, Callable[..., None]]]:
        """Each tensor that has stepped by a rule with `evaluate`, its state, and its `_swap`."""
        for number, group in enumerate(masters.with_masters(self._deepspeed(), groups)):
            if (rule := self._rule_of(group))._evaluates:
                paths, rules = _groups.paths_of(group, number), _groups.tensor_rules(rule, group)
                for path, param, own in zip(paths, group["params"], rules, strict=True):
                    if state := self.state.get(param):
                        yield param, state, partial(_swap, path, own, group, param, state)

    def _spread(self) -> None:
        """Renew the copies that others hold of the weights."""
        torch.clear_autocast_cache()
        reshard_modules()
        if zero := self._zero():
            sync_parameters(zero)
        if (wrapper := self._deepspeed()) is not None:
            masters.spread(wrapper)


def _swap(
    path: str, rule: Rule, group: Group, param: Tensor, state: State, method: str, kept: Tensor
) -> None:
    """In place. The kernel would round narrow slots anew, so it gets copies of those."""
    rule, state = rule._swap(method), completed(path, param, rule, state)
    narrow = {k: x.clone() for k, x in state.items() if isinstance(x, Tensor) and x.itemsize < 4}
    entry = Entry(path, rule, param, kept, state | narrow)
    counts = {"count": state["step"], "index": int(group["updates"])}
    inputs = [rule._hypers | counts | {name: float(group[name]) for name in rule._shared}]
    take_step([Work(*each, inputs) for each in plan([entry], Choice.of(group).mode)])


def _serve_trainer() -> None:
    """transformers' Trainer calls `eval` only to evaluate, and would save the training weights.

    From now on it also does so for callbacks that save, at the end of an epoch and so of training,
    and around all that it saves itself. It calls `train` before every step.
    """
    trainer: Any = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if trainer is None or hasattr(trainer.save_model, "evaluates"):
        return
    handler = sys.modules["transformers.trainer_callback"].CallbackHandler
    call_event = handler.call_event

    @wraps(call_event)
    def calling(self: Any, event: str, *args: Any, **kwargs: Any) -> Any:
        ours = _inside(self.optimizer) if event in ("on_step_end", "on_epoch_end") else None
        if ours and event == "on_epoch_end":
            ours.eval()
        control = call_event(self, event, *args, **kwargs)
        if ours and control.should_save:
            ours.eval()
        return control

    handler.call_event = calling
    # A checkpoint must have the weights and the optimizer in one mode.
    for name in {"save_model", "_save_checkpoint", "_tune_save_checkpoint"} & vars(trainer).keys():
        setattr(trainer, name, _while_evaluating(getattr(trainer, name)))


def _while_evaluating(save: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(save)
    def saving(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not ((ours := _inside(self.optimizer)) and ours._is_training()):
            return save(self, *args, **kwargs)
        ours.eval()
        try:
            return save(self, *args, **kwargs)
        finally:
            ours.train()

    vars(saving)["evaluates"] = True
    return saving


def _inside(optimizer: Any) -> Evaluating | None:
    """Ours, within any wrappers."""
    while optimizer is not None and not isinstance(optimizer, Evaluating):
        optimizer = vars(optimizer).get("optimizer", vars(optimizer).get("optim"))
    return optimizer
