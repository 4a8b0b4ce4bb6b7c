"""`record`, for any torch optimizer."""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lion_core import Rule
from lion_core._files.container import StrPath
from lion_core._util.dtypes import name_of
from lion_engines.torch.arrays import to_array
from lion_porting.trace import Observed, Recording, as_stock
from lion_torch._optim import groups
from lion_torch._optim.optimizer import Optimizer as OurOptimizer
from lion_torch._optim.optimizer import unwrapped

from ..codec import slots_of, step_of
from .forward import Watcher, sketch
from .model import Model, named_in_groups, parameter_names, stored
from .stock import counts_updates, groups_of, tensor_rules_of, trained_of, updates_of
from .wrapping import keep_gradients, unwrap


def record(
    optimizer: Optimizer,
    folder: StrPath,
    model: Model | None = None,
    *,
    start: int = 1,
    stop: int | None = None,
    last: int | None = None,
    overwrite: bool = False,
) -> Recording:
    """Write the weights, gradients and lr of each coming step to a trace, for `lion-suite diff`.

    Sharded tensors are gathered: then every rank must call this, each with a folder of its own.
    Otherwise, record on one rank.

    Compiled modules give no sketches. To see the loss, `torch.autograd.backward` is wrapped until
    the recording ends.

    Args:
        optimizer: Any optimizer. For ours and the stock ones, the trace also holds the rule.
        folder: It is made if need be.
        model: A module, or tensors by name. It gives the optimizer's parameters their names. Of a
            module, the trace also holds sketches of the forward pass.
        start: The first step to keep. A run's first update is step 1.
        stop: The last step to keep.
        last: Keep only this many of the latest steps.
        overwrite: Replace a trace that the folder holds. Otherwise that is a FileExistsError.

    Returns:
        The recording, which `close()` or a `with` block ends early. That restores `step`.
    """
    optimizer = unwrapped(optimizer)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, got {type(optimizer).__name__}")
    names = None if model is None else parameter_names(model)
    _parameters(optimizer, names)
    kind = f"{type(optimizer).__module__.split('.')[0]}.{type(optimizer).__name__}"
    recording = Recording(
        folder, "torch", kind, start=start, stop=stop, last=last, overwrite=overwrite
    )
    recording._sketcher = sketch
    if isinstance(model, torch.nn.Module):
        Watcher(recording, model, optimizer)
    step = optimizer.step

    # Step hooks would run twice for a subclass that calls its parent's step.
    @wraps(step)
    def recorded(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        watch = _Watch(recording, self, names)
        if args and callable(args[0]):
            args = (watch.after(args[0]), *args[1:])
        elif callable(kwargs.get("closure")):
            kwargs["closure"] = watch.after(kwargs["closure"])
        else:
            watch.observe()
        loss = step(*args, **kwargs)
        watch.finish()
        return loss

    # An lr scheduler wraps `step` in turn, and needs a bound method for that.
    optimizer.step = MethodType(recorded, optimizer)  # type: ignore[method-assign]
    recording._on_close(partial(unwrap, optimizer, recorded))
    recording._on_close(keep_gradients(optimizer, lambda: not recording._skips()))
    return recording


class _Watch:
    """One call of `step`."""

    def __init__(self, recording: Recording, optimizer: Any, names: dict[Tensor, str] | None):
        self._recording, self._optimizer, self._names = recording, optimizer, names
        self._count = 0
        self._seen: dict[str, Observed] = {}

    def after(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The closure makes the gradients, so they are observed after its first call."""

        def observed() -> Any:
            loss = closure()
            self.observe()
            return loss

        return observed

    @torch.compiler.disable
    def observe(self) -> None:
        optimizer = self._optimizer
        if counts_updates(optimizer):
            self._recording._seek(updates_of(optimizer))
        if self._seen or self._recording._skips():
            return
        self._count, rules = updates_of(optimizer), _rules(optimizer)
        plain, copy = groups_of(optimizer), self._recording._copy
        for name, (param, number) in _parameters(optimizer, self._names).items():
            group, rule = plain[number], rules.get(param)
            rule = None if rule and groups.below_zero(type(rule), group) else rule
            slots: Mapping[str, Any] = {}
            if rule and self._recording._needs_slots():
                slots = slots_of(trained_of(optimizer, param, number, rule), group)
            self._seen[name] = Observed(
                copy(to_array(param)),
                None if param.grad is None else copy(to_array(self._unscaled(param.grad))),
                rule,
                None if group.get("lr") is None else float(group["lr"]),
                step_of(optimizer.state.get(param, {}), group, self._count),
                {slot: copy(np.asarray(x)) for slot, x in slots.items()},
            )

    @torch.compiler.disable
    def finish(self) -> None:
        optimizer = self._optimizer
        if getattr(optimizer, "found_inf", None):  # GradScaler had a fused optimizer skip it.
            self._recording._drop_step()
        elif not self._seen:
            self._recording._pass()
        elif not counts_updates(optimizer) or updates_of(optimizer) != self._count:
            found = _parameters(optimizer, self._names)
            after = {name: stored(param) for name, (param, _) in found.items()}
            self._recording._add(self._count, self._seen, after)
        else:
            self._recording._drop_step()

    def _unscaled(self, grad: Tensor) -> Tensor:
        """GradScaler leaves the unscaling to a fused optimizer."""
        scale = getattr(self._optimizer, "grad_scale", None)
        return grad / scale.to(grad.device) if isinstance(scale, Tensor) else grad


def _parameters(optimizer: Optimizer, names: dict[Tensor, str] | None) -> dict[str, Any]:
    """In the model's order, from which `diff` takes that of the layers."""
    every = named_in_groups(optimizer, names).items()
    found = {name: (p, its) for name, (p, its) in every if p.requires_grad or p.grad is not None}
    if not found:
        raise ValueError("there is nothing to record: the optimizer's parameters are all frozen")
    return {name: found[name] for name in (names or {}).values() if name in found} or found


def _rules(optimizer: Optimizer) -> dict[Tensor, Rule]:
    """Each parameter's rule, where the formula is known."""
    try:
        rules = tensor_rules_of(optimizer)
    except (TypeError, ValueError):
        return {}
    ours = isinstance(optimizer, OurOptimizer)
    return rules if ours else {p: as_stock(rule, name_of(p.dtype)) for p, rule in rules.items()}
