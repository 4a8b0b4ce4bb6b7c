"""`audit`, for any torch optimizer."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lion_core import Rule
from lion_core._frontend import Form, for_weights, resolve
from lion_core._util.dtypes import SUPPORTED, name_of
from lion_engines.torch.private import is_flattened
from lion_engines.torch.sharding import awaited, dense_like, full_tensor, local
from lion_porting.audit import (
    MASTERED,
    UNGROUPED,
    Audit,
    Source,
    Step,
    Verdict,
    Watched,
    is_elementwise,
    sums_over_model,
    with_totals,
)
from lion_porting.totals import shared_in, with_norm
from lion_torch._layers import weights_of
from lion_torch._optim.optimizer import unwrapped

from ..codec import step_of
from . import declared, ranks
from .declared import Place
from .model import Model, parameter_names
from .stock import counts_updates, stock_class, updates_of
from .wrapping import around_step, keep_gradients

_PATCHED = "_optimizer_patched_step_method"


def audit(optimizer: Optimizer, model: Model, expect: Rule | None = None, steps: int = 5) -> Audit:
    """Watch the coming steps, and tell whether they are those that the optimizer declares.

    It changes no value, and takes itself off after its steps. Every rank must call it.

    It knows what is declared by our optimizers, by those of torch, timm and lion-pytorch and their
    subclasses, and by the Adam and Lion of bitsandbytes, torchao and DeepSpeed. For any other, pass
    `expect`. Under the Trainer, use `lion_torch.AuditCallback(expect=None, steps=5)`, which prints
    its `audit`.

    Args:
        optimizer: Any optimizer, also inside accelerate's, Lightning's or DeepSpeed's wrapper.
        model: A module, or tensors by name. Under DDP or DeepSpeed, pass the wrapped one.
        expect: The rule that the steps should follow, in place of what the optimizer declares. If
            it has no schedule, its lr rises and falls with that of each tensor's group.
        steps: The number of updates to watch. Those that a loss scaler skips do not count.

    Returns:
        The audit, to print, with its `faults`, what is `unjudged`, and whether it `passed`.
    """
    return _TorchAudit(optimizer, model, expect, steps)


class _TorchAudit(Audit):
    def __init__(self, optimizer: Any, model: Any, expect: Rule | None, steps: int) -> None:
        super().__init__(expect, steps)
        self._outer, self._inner = ranks.outer_and_inner(unwrapped(optimizer), model)
        if not isinstance(self._inner, Optimizer):
            raise TypeError(f"optimizer must be a torch optimizer, got {type(optimizer).__name__}")
        is_module = isinstance(model, nn.Module)
        self._model = model if is_module else {n: p for p, n in parameter_names(model).items()}
        if not self._parameters():
            raise ValueError("there is nothing to audit: the model has no trainable parameter")
        self._expected = self._resolved()
        self._start_lrs = {id(group): _lr(group) for group in self._inner.param_groups}
        self._places: dict[str, Place] = {}
        self._ungrouped: dict[str, Place] = {}
        self._begun: dict[str, Callable[[], None]] = {}
        self._digests: dict[str, list[Any]] = {}
        self._in_pieces: dict[str, float] = {}  # The shared slots of flat pieces.
        self._count, self._has_stepped, self._has_masters = 0, False, False
        if self._outer is not self._inner:  # It calls the inner one for each group.
            self._on_close(around_step(self._outer, self._locate, self._conclude))
        # With a loss scaler, accelerate puts a `step` of its own in place for each update.
        is_patched = hasattr(optimizer, _PATCHED)
        owner, name = (optimizer, _PATCHED) if is_patched else (self._inner, "step")
        self._on_close(around_step(owner, self._before, self._after, name))
        self._on_close(keep_gradients(self._inner, lambda: True))

    def close(self) -> None:
        if not self._closed:
            self._check_finite(self._places | self._ungrouped, self._seen < self._steps)
        super().close()
        self._model = self._outer = self._inner = None  # They may be freed while this is kept.
        self._places, self._ungrouped, self._begun = {}, {}, {}

    def _parameters(self) -> dict[str, Tensor]:
        names = parameter_names(self._model).items()
        return {name: p for p, name in names if p.requires_grad or p.grad is not None}

    def _resolved(self) -> dict[str, Rule]:
        if (rule := self._expect) is None:
            return {}
        if rule._parts and isinstance(self._model, nn.Module):
            rule = for_weights(rule, weights_of(self._model))
        params = self._parameters()
        shapes = [getattr(p, "ds_shape", p.shape) for p in params.values()]
        rules = resolve(rule, [*params], shapes)
        return {name: own._alone() for name, own in zip(params, rules, strict=True)}

    def _locate(self) -> None:
        params = self._parameters()
        held = {param for group in self._inner.param_groups for param in group["params"]}
        self._places, self._ungrouped = {}, {}
        for name, param in params.items():
            in_zero, place = ranks.zero_place(self._outer, param)
            own = getattr(param, "ds_tensor", param)
            if nn.parameter.is_lazy(own) or own.is_meta or name_of(own.dtype) not in SUPPORTED:
                continue
            if param in held or place:
                self._places[name] = place or Place(param)
            elif not in_zero:
                self._ungrouped[name] = Place(own)
            if ranks.is_distributed() and name not in self._digests and param.numel():
                peers = ranks.replica_set(self._model, name, param)
                self._digests[name] = [peers, peers or ranks.is_varied(param), ranks.digest(param)]
        for name, place in self._ungrouped.items():
            self._begin(name, place, Step(place.source(place.holder), None, UNGROUPED))

    def _before(self) -> None:
        optimizer, self._begun = self._inner, {}
        if self._outer is optimizer:
            self._locate()
        groups = {param: group for group in optimizer.param_groups for param in group["params"]}
        holders = {place.holder for place in self._places.values()}
        self._has_masters |= any(p.grad is not None and p not in holders for p in groups)
        self._count = updates_of(optimizer)
        rules: dict[Tensor, Rule] | str
        try:
            rules = declared.rules_of(optimizer)
        except (TypeError, ValueError) as error:
            rules = str(error)
        steps = {}
        for name, place in self._places.items():
            if (group := groups.get(param := place.holder)) is not None:
                own = rules if isinstance(rules, str) else rules[param]._alone()
                step = self._step(name, place, group, own)
                steps[name] = step, Form(tuple(param.shape)), name_of(param.dtype)
        clips = (x.rule.clip for x, _, _ in steps.values() if isinstance(x.rule, Rule))
        is_clipped = any(clip and clip.global_norm for clip in clips)
        known = with_norm(self._grad_norm(groups)) if is_clipped else {}
        for name, step in with_totals(steps, known).items():
            if watched := self._begin(name, place := self._places[name], step):
                self._begun[name] = partial(self._end_update, watched, place, step.rule)

    def _step(self, name: str, place: Place, group: Any, own: Rule | str) -> Step:
        optimizer, param = self._inner, place.holder
        rule, weight = self._expected.get(name, own), place.source(param)
        state = optimizer.state.get(param, {})
        if isinstance(rule, Rule) and place.stretch and not is_elementwise(rule):
            rule = f"{rule._name} needs whole tensors, and ZeRO holds flat pieces"
        shared = shared_in(group, rule) if isinstance(rule, Rule) else {}
        if sums_over_model(rule) and (place.stretch or is_flattened(param)):
            self._in_pieces |= {slot: x.value for slot, x in shared.items()}
            rule = "its rule sums over the model, of which this rank holds flat pieces"
        if isinstance(rule, str):
            return Step(weight, None, rule)
        index = self._count if counts_updates(optimizer) else self._index()
        rule, lr = rule._at(index), rule._next_lr(index)
        if name in self._expected and not rule.schedule:
            lr *= self._lr_factor(group, own)
        # One that hands its steps to another, as ZeroRedundancyOptimizer does, has no state.
        delegates = any(isinstance(x, Optimizer) for x in vars(optimizer).values())
        is_hidden = delegates or (state and len(shared) < len(rule._shared))
        return Step(
            weight,
            None if param.grad is None else self._grad(place),
            rule,
            lr,
            step_of(state, group, self._count),
            None if is_hidden else declared.slots_of(state, rule, place),
            declared.is_coarse(state),
            shared=shared,
        )

    def _begin(self, name: str, place: Place, step: Step) -> Watched | None:
        """This rank's part, unless the rule needs all. Then every rank does as the others do."""
        param, dtype = place.holder, name_of(place.holder.dtype)
        shape = (place.stretch.stop - place.stretch.start,) if place.stretch else tuple(param.shape)
        if local(param) is not param:
            if isinstance(step.rule, Rule) and not is_elementwise(step.rule):
                step = _gathering(step)
            else:
                shape = tuple(local(param).shape)
        if not math.prod(shape):
            return None
        watched = self._watched(name, Form(shape), dtype)
        watched.begin(step)
        return watched

    def _end_update(self, watched: Watched, place: Place, rule: Rule | str) -> None:
        param, state = place.holder, self._inner.state.get(place.holder, {})
        weight, carry = place.source(param), declared.carry_of(state, place)
        if isinstance(rule, Rule):
            is_stock = stock_class(type(self._inner)) is not None
            hides = not is_stock and declared.may_hide_bits(state, rule, param)
            watched.rounds_to_nearest = None if hides else is_stock
            if local(param) is not param and not is_elementwise(rule):
                weight, carry = _gathered(weight), carry and _gathered(carry)
        if param.grad is not None and getattr(self._inner, "grad_scale", None) is None:
            watched.regrade(self._grad(place))
        watched.end(weight, carry)

    def _after(self) -> None:
        optimizer, begun, self._begun = self._inner, self._begun, {}
        if getattr(optimizer, "found_inf", None):  # GradScaler had a fused optimizer skip it.
            return
        if counts_updates(optimizer) and updates_of(optimizer) == self._count:
            return
        for end in begun.values():
            end()
        self._has_stepped = True
        if self._outer is optimizer:
            self._conclude()

    def _conclude(self) -> None:
        if not self._has_stepped:
            return
        self._has_stepped = False
        for name, place in self._ungrouped.items():
            if name in self._tensors:
                self._tensors[name].end(place.source(place.holder))
                if self._has_masters:
                    self._tensors[name].rule = MASTERED
                    self._tensors[name].obstacles = {MASTERED: None}
        turns, left = min(3, self._steps - 1), self._steps - self._seen - 1
        if 0 < left <= turns:  # The states take turns before the last step, which reads weights.
            by_size = sorted(self._places.items(), key=lambda x: -x[1].holder.numel())
            turn = by_size[left - 1 :: turns]
            self._check_finite(dict(turn), with_state=True)
        if self._seen + 1 < self._steps or not ranks.is_distributed():
            self._count_step()
            return
        params = self._parameters()
        digests = {
            n: [*x, ranks.digest(params[n])] for n, x in self._digests.items() if n in params
        }
        self._digests = {}
        self._count_step()
        self._judged = ranks.merged(
            self._judge(), digests, self._in_pieces, next(iter(params.values())).device
        )

    def _judge(self) -> dict[str, Verdict]:
        if not self._closed:
            self._check_finite(self._places | self._ungrouped, with_state=True)
        verdicts = super()._judge()
        for name in self._digests.keys() & verdicts.keys():
            verdicts[name].unjudged.append("its replicas are compared only after the last step")
        return verdicts

    def _check_finite(self, places: Mapping[str, Place], with_state: bool) -> None:
        """Of whole tensors. What is not finite stays so, so once near the end will do."""
        for name, (holder, stretch) in places.items():
            state = self._inner.state.get(holder, {}) if with_state else {}
            held = [holder, *(x for x in state.values() if isinstance(x, Tensor))]
            if name in self._tensors:
                parts = (x[stretch] if stretch and x.shape == holder.shape else x for x in held)
                self._tensors[name].is_finite &= all(map(_is_finite, parts))

    def _index(self) -> int:
        """Where an expected schedule is. Stock SGD keeps no count."""
        return self._count or self._seen

    def _lr_factor(self, group: Any, own: Rule | str) -> float:
        """How far a scheduler, the loop or our own schedule has taken the lr from its base."""
        base = group.get("max_lr", group.get("initial_lr", self._start_lrs.get(id(group))))
        factor = _lr(group) / float(base) if base else 1.0
        if isinstance(own, Rule) and own.schedule and own.lr:
            factor *= own._next_lr(self._count) / own.lr
        return factor

    def _grad(self, place: Place) -> Source:
        """GradScaler leaves the unscaling to a fused optimizer."""
        param, scale = place.holder, getattr(self._inner, "grad_scale", None)
        assert param.grad is not None
        if param.grad.is_sparse:
            source: Source = lambda at: place.source(param.grad.to_dense())(at)  # type: ignore[union-attr]  # noqa: E731
        else:
            source = place.source(dense_like(param.grad, param))
        if not isinstance(scale, Tensor):
            return source
        return lambda places: source(places) / np.float32(scale.item())

    def _grad_norm(self, params: Iterable[Tensor]) -> float:
        grads = (dense_like(p.grad, p) for p in params if p.grad is not None)
        norms = (float(full_tensor(torch.linalg.vector_norm(_wide(x)))) for x in grads)
        scale = getattr(self._inner, "grad_scale", None)
        return math.hypot(*norms) / (1.0 if scale is None else float(scale))


def _lr(group: Any) -> float:
    return float(group.get("lr") or 0.0)


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype.itemsize < 4 else x


def _is_finite(tensor: Tensor) -> bool:
    """A sum takes no memory, but may overflow."""
    x = awaited(tensor.detach())
    if type(x) is not Tensor or x.layout != torch.strided or not x.is_floating_point():
        return True
    return bool(x.sum().isfinite() or torch.stack(torch.aminmax(x)).isfinite().all())


def _gathered(source: Source) -> Source:
    """Of a DTensor, by places in the whole tensor. A small slot is shorter than those."""

    def read(places: np.ndarray | None) -> np.ndarray:
        whole = source(None)
        return whole if places is None or whole.size <= places[-1] else whole[places]

    return read


def _gathering(step: Step) -> Step:
    slots = step.slots and {name: _gathered(x) for name, x in step.slots.items()}
    grad = step.grad and _gathered(step.grad)
    return step._replace(weight=_gathered(step.weight), grad=grad, slots=slots)
