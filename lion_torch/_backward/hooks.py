"""`step_in_backward`: which tensors step when, and what `Optimizer.step` has left to do."""

import gc
import threading
import weakref
from collections import Counter
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lion_core._util.checks import whole_number
from lion_engines.torch.private import (
    after_backward,
    holders_of_memory,
    is_last_hook,
    version,
    without_subclasses,
)
from lion_engines.torch.runners.addresses import is_tracing, overlap_turns
from lion_engines.torch.unsupported import Unsupported

from .._optim.groups import has_shape, paths_of
from .._optim.optimizer import Optimizer, unwrapped
from . import guards, refusals, stepped
from .heap import Heap
from .stepper import PartialStepper

#: Gradients wait for each other until they have this share of all elements. That bounds the calls.
_SHARE = 1 / 32


def step_in_backward(optimizer: torch.optim.Optimizer, *, accumulate: int = 1) -> "Handle":
    """Step each tensor as its gradient arrives, and free that gradient.

    The loop stays as it is, and gives the weights and state of ordinary steps, bit for bit.
    `optimizer.step()` completes each step. Every `backward()` that reaches the parameters steps
    them, and leaves their `grad` None; so set the lr before it, and change a gradient in its
    parameter's `register_hook`. While `audit` or `record` watches, gradients stay until `step()`.

    It works with FSDP2, tied weights and activation checkpointing. Before any change, it refuses a
    rule that needs the whole model's gradients, as `Clip(global_norm=...)` does; a `GradScaler`;
    DDP, ZeRO, DeepSpeed and FSDP1; a Hugging Face or Lightning `Trainer` that clips; and
    `zero_grad(set_to_none=False)`. Between `backward()` and `step()`, it refuses `clip_grad_norm_`,
    `zero_grad()`, saving, a change to the settings, and any use of a weight that has stepped.

    Args:
        optimizer: One of `lion_torch` or `lion_torch.optim`.
        accumulate: The backward passes in each step. All gradients are held until the last one, so
            this saves no memory. A Trainer's own setting takes its place.

    Returns:
        A handle, whose `remove()` or `with` block brings back ordinary steps. A copy or a pickle of
        the optimizer takes ordinary steps.
    """
    refusals.check_optimizer(inner := unwrapped(optimizer))
    if whole_number("accumulate", accumulate) < 1:
        raise ValueError(f"accumulate must be at least 1, got {accumulate}")
    return Handle(inner, accumulate)


class Handle:
    """What `step_in_backward` returns."""

    def __init__(self, optimizer: Optimizer, accumulate: int) -> None:
        if optimizer._backward and optimizer._backward.stepped:
            raise RuntimeError("step_in_backward has already begun a step of this optimizer")
        self._optimizer, self._hooks = optimizer, Hooks(optimizer, accumulate)
        optimizer._backward = self._hooks

    def remove(self) -> None:
        """Take the hooks off. The next `optimizer.step()` completes a step that has begun."""
        self._hooks.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class Hooks:
    """One optimizer's. A gradient that they leave in place is stepped by `Optimizer.step`.

    torch never collects what a parameter's hook refers to, so each has only a weak reference.

    Attributes:
        stepped: The tensors that have taken this step, by id, and the version that it gave them.
    """

    def __init__(self, optimizer: Optimizer, accumulate: int) -> None:
        self._optimizer: Any = weakref.ref(optimizer)
        self._declared, self._lock = accumulate, threading.RLock()  # Each device has a thread.
        self._handles: dict[int, RemovableHandle] = {}
        self._params: list[Tensor] = []
        self._outline: list[int] = []
        self._holders: dict[int, int] = {}  # The fewest that each tensor's memory has had.
        self._is_spent = False  # Whether ordinary steps would still have the gradients.
        self._trainers: int | None = None  # A trainer's own `accumulate`.
        self._is_queued = False  # Whether the end of this pass will call back.
        self._is_on = True
        self.stepped: dict[int, Any] = {}
        self.restart()
        self._check(optimizer)
        refusals.check_not_wrapped(self._params)
        self._attach()
        self._take_off = weakref.finalize(self, _take_off, self._handles, self._params)
        guards.ACTIVE.add(self)
        guards.install()

    def restart(self) -> None:
        """Forget the step that has begun, and the plans: a state has been loaded."""
        self._stepper, self._has_looked = PartialStepper(), False
        self._close()

    def remove(self) -> None:
        self._is_on = False
        self._take_off()
        if not self.stepped and (optimizer := self._optimizer()) and optimizer._backward is self:
            optimizer._backward = None
            guards.ACTIVE.discard(self)

    # What the optimizer calls.

    @torch.compiler.disable
    def finish(self) -> bool:
        """Take the ordinary step of what is left. Returns as `Optimizer._stepped` does."""
        optimizer, added = self._optimizer(), self._added
        stepped.unmark(self._params)
        early, fault = self.stepped, self.stepped and self._fault()
        self._close()
        if fault:
            raise RuntimeError(
                f"{fault} between backward() and step(), but step_in_backward had already stepped"
            )
        if not early and self._is_on:
            self._check(optimizer)
        left = [x for x in self._params if x.grad is not None]
        if self._is_spent and not (early or left):
            raise RuntimeError(
                "step_in_backward has already used the last backward pass's gradients, and freed "
                "them. To take a step without gradients, call zero_grad() first"
            )
        known = len(optimizer.state) - added
        is_taken = optimizer._stepped(has_begun=bool(early))
        if added:  # As an ordinary step would have added them.
            new = set(list(optimizer.state)[known:])
            for param in (x for x in self._params if x in new):
                optimizer.state[param] = optimizer.state.pop(param)
        for param in left:
            param.grad = None
        self._is_spent |= bool(left)
        self._attach() if self._is_on else self.remove()
        return is_taken

    def zero_grad(self, set_to_none: bool) -> None:
        self.check_between_steps("zero_grad() cannot drop this step")
        if not set_to_none:
            raise ValueError(
                "step_in_backward frees each gradient, so none is left to fill with zeros, on "
                "which an idle tensor would step: call zero_grad() without set_to_none=False"
            )
        self._close()
        self._is_spent = False

    def zero_grad_of(self, module: torch.nn.Module, set_to_none: bool) -> None:
        """A module may hold only some of the tensors, or none."""
        if any(id(param) in (self.stepped or self._places) for param in module.parameters()):
            self.zero_grad(set_to_none)

    def check_between_steps(self, what: str) -> None:
        if self.stepped:
            raise stepped.too_late(what)

    # During the backward pass.

    def arrive(self, param: Tensor) -> None:
        with self._lock:
            optimizer, key = self._optimizer(), id(param)
            if optimizer is None:
                return
            if key in self.stepped:
                raise RuntimeError(
                    f"{self._path(key)!r} got a second gradient before optimizer.step(), but "
                    "step_in_backward has already stepped it. To accumulate over N backward "
                    "passes, pass accumulate=N. If the weight is shared between checkpoints, pass "
                    "use_reentrant=False to them. Freeze the parameters for another model's loss"
                )
            guards.check_unscaled()
            if not self._arrivals:
                self._begin(optimizer)
            self._arrivals[key] += 1
            passes = self._trainers or self._declared
            if self._arrivals[key] < passes:
                return
            if passes > 1 and not (self.stepped or self._waiting):
                self._begin(optimizer)  # The loop may have set the lr since the first pass.
            if not self._may_step(optimizer, param):
                return
            if not self._is_queued:
                self._is_queued = True
                after_backward(self._end_pass)
            # On a GPU, a gradient is complete only for the stream that made it.
            where = torch.cuda.current_stream(param.device) if param.is_cuda else param.device
            self._waiting.setdefault(where, {})[key] = param
            self._elements[where] += param.numel()
            if self._elements[where] >= self._enough:
                self._step(optimizer, where)

    def _begin(self, optimizer: Optimizer) -> None:
        self._check(optimizer, begins=True)
        if not self._has_looked:
            guards.install()
            refusals.check_not_wrapped(self._params)
            self._trainers, self._has_looked = refusals.trainer_accumulation(optimizer), True
        self._settings = self._numbers(optimizer)
        self._attach(only_new=True)

    def _may_step(self, optimizer: Optimizer, param: Tensor) -> bool:
        """Not if the gradient or the old weight has another use, now or later in the pass."""
        key = id(param)
        return not (
            key not in self._places
            or key in self._sharing
            or param.grad is None
            or torch.is_grad_enabled()  # create_graph=True.
            or any(is_watching() for is_watching in optimizer._watchers)
            or holders_of_memory(param) > self._holders[key]
            or not is_last_hook(param, self._handles[key].id)
            or (not self.stepped and optimizer._counts_updates and optimizer._is_dummy_step())
        )

    @torch.compiler.disable
    def _end_pass(self) -> None:
        with self._lock:
            self._is_queued = False
            for where in list(self._waiting):
                self._step(self._optimizer(), where)

    def _step(self, optimizer: Optimizer, where: Any) -> None:
        """Step the tensors that wait there."""
        params, self._elements[where] = self._waiting.pop(where), 0
        try:
            with without_subclasses():
                self._stepper.check_tensors(optimizer, self._params)
                places = [self._places[key] for key in params]
                fresh = self._stepper.step(optimizer, places)
        except Unsupported as obstacle:
            raise _refusal(obstacle) from None
        for param, state in fresh.items():
            self._added += param not in optimizer.state
            optimizer.state.setdefault(param, {}).update(state)
        for key, param in params.items():
            self._heap.free_gradient(param)
            self.stepped[key] = version(param)
        self._is_spent, self._states = True, len(optimizer.state)
        stepped.mark(params.values(), self._trainers is not None)

    # Around it.

    def _close(self) -> None:
        stepped.unmark(self._params)
        self._arrivals, self._elements = Counter[int](), Counter[Any]()
        self._waiting: dict[Any, dict[int, Tensor]] = {}
        self.stepped, self._added, self._is_queued = {}, 0, False

    def _check(self, optimizer: Optimizer, begins: bool = False) -> None:
        """Follow the groups, and refuse what cannot be right, while nothing has changed."""
        params = [param for group in optimizer.param_groups for param in group["params"]]
        refusals.check_ranks(optimizer, params)
        if is_tracing():
            raise RuntimeError("step_in_backward cannot step under a fake tensor mode")
        try:
            optimizer._begin_step(False) if begins else optimizer._adopt_groups()
            self._stepper.begin(optimizer)
        except Unsupported as obstacle:
            raise _refusal(obstacle) from None
        trained = [x for x in params if x.requires_grad and x.layout == torch.strided]
        trained = list(filter(has_shape, trained))
        if (outline := [*map(id, params), *map(id, trained)]) != self._outline:
            self._sort(trained)
            self._params[:], self._outline = params, outline
            self._places = {id(param): at for at, param in enumerate(params)}

    def _sort(self, trained: list[Tensor]) -> None:
        own = set(map(id, trained))
        if self._is_taken(own):
            gc.collect()  # An optimizer that was dropped may be part of a cycle.
        if self._is_taken(own):
            raise RuntimeError(
                "step_in_backward already steps some of these parameters: remove() that handle"
            )
        for key in self._handles.keys() - own:
            self._handles.pop(key).remove()
        self._heap, self._sharing = Heap(trained), _sharing_memory(trained)
        self._enough = _SHARE * sum(x.numel() for x in trained)
        self._holders = {id(x): self._holders.get(id(x), holders_of_memory(x)) for x in trained}

    def _is_taken(self, keys: set[int]) -> bool:
        return any(not keys.isdisjoint(x._handles) for x in guards.ACTIVE if x is not self)

    def _attach(self, only_new: bool = False) -> None:
        """Ours must be a tensor's last hook, since the others need the gradient."""
        if only_new and len(self._handles) == len(self._holders):
            return
        for param in self._params:
            key, handle = id(param), self._handles.get(id(param))
            if key not in self._holders or not param.requires_grad or (handle and only_new):
                continue
            self._holders[key] = min(self._holders[key], holders_of_memory(param))
            if not (handle and is_last_hook(param, handle.id)):
                if handle:
                    handle.remove()
                self._handles[key] = param.register_post_accumulate_grad_hook(_hook(self))

    def _numbers(self, optimizer: Optimizer) -> list[Any]:
        """Of each group that this step began with. None for one that must be read anew."""
        return [
            (settings._values, _value(group["lr"]), _value(group.get("updates")))
            if settings.follow(group)
            else None
            for settings, group in zip(self._stepper.settings, optimizer.param_groups, strict=False)
        ]

    def _fault(self) -> str | None:
        """What an ordinary step would have taken into account."""
        if self._numbers(self._optimizer()) != self._settings:
            return "the lr or another setting changed"
        if len(self._optimizer().state) < self._states:
            return "the state was cleared"
        for key, left in self.stepped.items():
            if (param := self._params[self._places[key]]).grad is not None:
                return f"{self._path(key)!r} got a gradient"
            if isinstance(left, int) and version(param) != left:
                return f"{self._path(key)!r} changed"
        return None

    def _path(self, key: int) -> str:
        groups = enumerate(self._optimizer().param_groups)
        return [path for at, group in groups for path in paths_of(group, at)][self._places[key]]


def _sharing_memory(params: list[Tensor]) -> set[int]:
    """Their ids. The order of their steps may matter, and views have one version for autograd."""
    storages = [id(x.untyped_storage()) for x in params]
    users, turns = Counter(storages), (overlap_turns(params), overlap_turns(params[::-1])[::-1])
    found = zip(params, storages, *turns, strict=True)
    return {id(x) for x, storage, before, after in found if users[storage] > 1 or before or after}


def _hook(hooks: Hooks) -> Any:
    reference = weakref.ref(hooks)
    return lambda param: _arrive(reference(), param)


@torch.compiler.disable
def _arrive(hooks: Hooks | None, param: Tensor) -> None:
    if hooks:
        hooks.arrive(param)


def _take_off(handles: dict[int, RemovableHandle], params: list[Tensor]) -> None:
    stepped.unmark(params)
    while handles:
        handles.popitem()[1].remove()


def _refusal(obstacle: Unsupported) -> Unsupported:
    return type(obstacle)(f"{obstacle}, so step_in_backward cannot take the step")


def _value(x: Any) -> Any:
    """To read a number on a device would wait for it."""
    if isinstance(x, Tensor):
        return x.item() if x.is_cpu else (id(x), version(x))
    return x
