"""Sketches of a torch module's forward pass, its loss, and the gradients' norm before any clip."""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lion_core._util.dtypes import name_of
from lion_engines.torch.sharding import full_tensor
from lion_porting.trace import Recording
from lion_porting.trace.sketches import TF32, Tape, epsilon_of, of_array, places

_watchers: WeakSet["Watcher"] = WeakSet()


def sketch(x: Any) -> tuple[float, Any, Any] | None:
    if not isinstance(x, Tensor):
        return of_array(x)
    if type(x) not in (Tensor, nn.Parameter) or x.is_complex() or not x.numel():
        return None
    with suppress(RuntimeError, TypeError):  # It is sparse, nested, on no device, or under vmap.
        at = torch.as_tensor(np.stack(places(x.shape)), device=x.device)
        values = x.detach().take(at).to(x.dtype if x.dtype == torch.float64 else torch.float32)
        return epsilon_of(name_of(x.dtype), TF32 * x.is_cuda), x.numel(), values.numpy(force=True)
    return None


class _Hook:
    """It does nothing in compiled code, nor in a copy or a pickle of the model."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling():
            self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        """As a function of the standard library's that takes any arguments and returns None."""
        return partial, (sys.audit, "lion_torch.record")


class Watcher:
    """Follows the calls that autograd records, from the outermost module to `backward`."""

    def __init__(self, recording: Recording, model: nn.Module, optimizer: Any) -> None:
        self._recording, self._optimizer = recording, optimizer
        self._tape, self._outermost = Tape(sketch), set[str]()
        self._depth, self._is_on, self._random_state = 0, False, b""
        self.in_backward = False
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                enter, leave = (_Hook(partial(x, name)) for x in (self._enter, self._leave))
                for handle in (
                    module.register_forward_pre_hook(enter, with_kwargs=True),
                    module.register_forward_hook(leave, always_call=True),
                ):
                    recording._on_close(handle.remove)
        _watchers.add(self)
        recording._on_close(partial(_release, self))
        if not hasattr(torch.autograd.backward, "_is_watched"):
            torch.autograd.backward = _watched(torch.autograd.backward)

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._depth = self._depth + 1 if name else 1
        if self._depth == 1:
            is_training = torch.is_grad_enabled() and not self.in_backward
            self._is_on = is_training and not self._recording._skips()
            if self._is_on:
                self._begin(name, tree_leaves((args, kwargs)))
        if self._is_on:
            kind = type(module).__name__
            self._tape.add(name, "input", kind, tree_leaves((args, kwargs)), self._drew())
            self._tape.add(name, "old buffer", kind, _buffers(module))

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._is_on:
            kind = type(module).__name__
            self._tape.add(name, "output", kind, tree_leaves(output), self._drew())
            self._tape.add(name, "buffer", kind, _buffers(module))

    def _begin(self, name: str, inputs: list[Any]) -> None:
        if not all(map(math.isfinite, self._recording._forward.numbers("grad norm"))):
            self._recording._drop_step()  # A loss scaler skipped it.
        if name in self._outermost:  # No backward pass followed, as in an evaluation.
            self._tape, self._outermost = Tape(sketch), set()
        if not self._outermost:
            self._tape.add("", "data", "", (x for x in inputs if isinstance(x, Tensor)))
        self._outermost.add(name)
        self._drew()

    def _drew(self) -> bool:
        """Whether a default generator has moved since this was last asked."""
        states = [torch.get_rng_state()]
        states += [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
        before, self._random_state = self._random_state, b"".join(x.numpy().data for x in states)
        return before != self._random_state

    def after_backward(self, loss: Any) -> None:
        if not self._outermost:  # It was another model's.
            return
        tape, self._tape, self._outermost = self._tape, Tape(sketch), set()
        tape.add("", "loss", "", [x for x in tree_leaves(loss) if getattr(x, "ndim", 1) == 0])
        grads = (p.grad for group in self._optimizer.param_groups for p in group["params"])
        norms = (_norm(grad) for grad in grads if grad is not None)
        tape.add("", "grad norm", "", [math.hypot(*norms)])
        self._recording._saw(tape.points)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._recording._forward.ranks = torch.distributed.get_world_size()


def _buffers(module: nn.Module) -> list[Tensor]:
    return [x for x in module.buffers(recurse=False) if x.is_floating_point()]


def _norm(grad: Tensor) -> float:
    grad = grad.detach().coalesce().values() if grad.is_sparse else grad.detach()
    wide = torch.promote_types(grad.dtype, torch.float32)
    return float(full_tensor(torch.linalg.vector_norm(grad, dtype=wide)))


def _watched(backward: Any) -> Any:
    """torch has no hook that is shown the loss. `Tensor.backward` calls this function."""

    @wraps(backward)
    def watched(tensors: Any, *args: Any, **kwargs: Any) -> None:
        outer = [watcher for watcher in _watchers if not watcher.in_backward]
        for watcher in outer:
            watcher.in_backward = True
        try:
            backward(tensors, *args, **kwargs)
        finally:
            for watcher in outer:
                watcher.in_backward = False
        for watcher in outer:
            watcher.after_backward(tensors)

    vars(disabled := torch.compiler.disable(watched)).update(_is_watched=backward)
    return disabled


def _release(watcher: Watcher) -> None:
    _watchers.discard(watcher)
    if not _watchers:
        torch.autograd.backward = getattr(
            torch.autograd.backward, "_is_watched", torch.autograd.backward
        )
