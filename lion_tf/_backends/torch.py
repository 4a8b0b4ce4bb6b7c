"""Keras on torch, where a step runs eagerly."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import keras
import torch

from lion_core._backend import Ops
from lion_core._frontend import SharedSlots
from lion_core._util.checks import MAX_COUNT
from lion_core._util.dtypes import COMPLEX
from lion_engines.torch import Stepper
from lion_engines.torch.runners.ops import TorchOps

from .base import Backend, Parameter, Step, Stepped, Values, Weight

_PLAIN = (torch.nn.Parameter, torch.Tensor)
_in_stateless_scope = vars(inspect.getmodule(keras.StatelessScope))["in_stateless_scope"]


class TorchBackend(Backend):
    @property
    def ops(self) -> Ops:  # type: ignore[override]
        return TorchOps()

    # Inductor would fuse products with sums.
    untranslated: Any = staticmethod(torch.compiler.disable)

    def storable(self, dtype: str) -> str:
        is_narrow = dtype == "float64" and keras.ops.zeros(()).is_mps
        return "float32" if is_narrow else dtype

    def can_shard(self, dtype: str) -> bool:
        return dtype != "int16"  # No collective takes it.

    def read(self, variable: Any) -> Any:
        return _whole((variable.value if _in_stateless_scope() else variable._value).detach())

    def copy(self, variable: Any) -> Any:
        return self.read(variable).clone()

    def read_only(self, tensor: Any) -> Any:
        """torch refuses a write to a tensor of its inference mode, but only after it is done."""
        with torch.inference_mode():
            return tensor.clone()

    def prepare_count(self, count: Any) -> None:
        """Keras takes as long to add 1 as the engine takes for a small model's step."""

        def assign_add(value: Any) -> Any:
            if type(value) is int and type(count._value) in _PLAIN and not _in_stateless_scope():
                return count._value.add_(value)
            return type(count).assign_add(count, value)

        count.assign_add = assign_add

    def as_reals(self, tensor: Any) -> Any:
        return torch.view_as_real(tensor) if tensor.is_complex() else tensor

    def from_reals(self, tensor: Any, dtype: str) -> Any:
        return torch.view_as_complex(tensor) if dtype in COMPLEX else tensor

    def gradients(
        self, grads: Sequence[Any], parameters: Sequence[Parameter], is_direct: bool
    ) -> list[Any]:
        """Converting a gradient takes longer than a small tensor's step, and few need it."""
        return [
            grad if grad is None or (is_direct and _is_ready(grad, p)) else self.dense(grad, p)
            for grad, p in zip(grads, parameters, strict=True)
        ]

    def dense(self, grad: Any, parameter: Parameter) -> Any:
        return _whole(super().dense(grad, parameter).detach()).to_dense().resolve_conj()

    def computing(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    def stepper(self, weights: Sequence[Weight], shared: SharedSlots, is_partial: bool) -> Step:
        rules, paths = [x.rule for x in weights], [x.parameter.path for x in weights]
        step = partial(Stepper(output_axis=-1).step, rules, paths=paths, shared=shared)
        return partial(self._step, step, [x.variables for x in weights])

    def _step(
        self, step: Any, variables: Any, grads: Any, values: Values, hypers: Mapping, count: Any
    ) -> Stepped:
        """The engine writes in place. In a stateless step, or if sharded, it gets copies."""
        is_stateless, copies = _in_stateless_scope(), {}

        def copied(variable: Any) -> Any:
            if id(variable) not in copies:
                copies[id(variable)] = variable, self.copy(variable)
            return copies[id(variable)][1]

        slots = [
            {
                name: copied(x) if is_stateless or type(x._value) not in _PLAIN else x._value
                for name, x in own.items()
            }
            for own in variables
        ]
        for own, small in zip(slots, values, strict=True):
            for name, value in small.items():
                own[name] = small[name] = value.clone()
        params = [own.pop("param") for own in slots]
        grads = [
            g if g.is_cpu and p.is_cpu else g.to(p.device)
            for g, p in zip(grads, params, strict=True)
        ]
        shared = step(params, grads, slots, hypers, count.clamp(max=MAX_COUNT))
        for variable, value in copies.values():
            self.write(variable, value)
        return values, shared


def _is_ready(grad: Any, parameter: Parameter) -> bool:
    return (
        type(grad) is torch.Tensor
        and grad.dtype is getattr(torch, parameter.dtype, None)
        and grad.shape == parameter.shape
        and grad.layout is torch.strided
        and not (grad.requires_grad or grad.is_conj())
    )


def _whole(tensor: Any) -> Any:
    """Under `keras.distribution`, each rank steps the whole tensor, and `assign` keeps its part."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


BACKEND = TorchBackend()
