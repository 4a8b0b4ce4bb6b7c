"""Optimizers in PyTorch."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lion_core import Partition, Rule
from lion_core._util.dtypes import name_of, to_numpy, working

from ..arrays import Tensors, Values
from .base import Driver, check_devices


class Optimizer(Driver):
    """Any `torch.optim.Optimizer`, which `build` makes from the parameters by name."""

    framework = "torch"

    def __init__(self, build: Callable[[dict], Any], params: Tensors, device: str = "cpu") -> None:
        self._params = {
            name: torch.nn.Parameter(_to_torch(param, device)) for name, param in params.items()
        }
        self._device = device
        self.optimizer = build(self._params)
        getattr(self.optimizer, "train", lambda: None)()  # schedulefree's starts in eval mode.

    def step(self, grads: Tensors, lr: float | None) -> None:
        for name, param in self._params.items():
            param.grad = _to_torch(grads[name], self._device) if name in grads else None
        if lr is not None:
            for group in self.optimizer.param_groups:
                group["lr"] = self._lr_of(group, lr)
        self.optimizer.step()

    def _lr_of(self, group: dict[str, Any], lr: float) -> float:
        return lr

    def save(self) -> Any:
        return copy.deepcopy(self.optimizer.state_dict())

    def load(self, saved: Any) -> None:
        self.optimizer.load_state_dict(saved)

    def params(self) -> Tensors:
        return {name: _to_numpy(param) for name, param in self._params.items()}


class _OnDevice(Optimizer):
    def check_placement(self) -> None:
        check_devices((param.device.type for param in self._params.values()), self._device)


class _Ours(_OnDevice):
    def __init__(self, rule: Rule, params: Tensors, device: str, options: dict[str, bool]) -> None:
        import lion_torch

        def build(named: dict) -> Any:
            return lion_torch.from_rule(rule, list(named.items()), **options)

        super().__init__(build, params, device)
        self._rule, self._fused = rule, options.get("fused", False)

    def _lr_of(self, group: dict[str, Any], lr: float) -> float:
        if not isinstance(self._rule, Partition):
            return lr
        own, dtype = self._rule.parts[group["rule_part"]].rule.lr, group["params"][0].dtype
        return self._rule.replace(lr=lr)._lr_of(own, working(name_of(dtype)))

    def slots(self) -> Values:
        names = {param: name for name, param in self._params.items()}
        work = max(working(name_of(param.dtype)) for param in names)
        shared = {
            (slot, names[param]): np.array(float(group[slot]), work)
            for group in self.optimizer.param_groups
            for slot in self.optimizer._rule_of(group)._shared
            for param in group["params"]
        }
        return shared | {
            (slot, name): _to_numpy(getattr(value, "codes", value))
            for name, param in self._params.items()
            for slot, value in self.optimizer.state[param].items()
            if slot != "step"
        }

    def check_placement(self) -> None:
        super().check_placement()
        steppers = self.optimizer._steppers.values()
        ran = {batch.kind.mode for stepper in steppers for batch in stepper.batches}
        if self._fused and ran - {"fused", "triton"}:
            raise RuntimeError("the kernel failed its self-check, and plain operations ran instead")


def _to_torch(array: np.ndarray, device: str) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.view(np.int16), device=device).view(torch.bfloat16)
    return torch.tensor(array, device=device)


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().to("cpu", copy=True)
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(to_numpy("bfloat16"))
    return tensor.numpy()


def start(rule: Rule, params: Tensors, device: str, **options: bool) -> Driver:
    return _Ours(rule, params, device, options)


def start_drop_in(build: Callable[..., Any], params: Tensors, device: str) -> Driver:
    return _OnDevice(lambda named: build(list(named.items())), params, device)


def device_name(device: str) -> str | None:
    if device == "cuda" and torch.cuda.is_available():
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        return f"{torch.cuda.get_device_name()} ({toolkit})"
    if device == "mps" and torch.backends.mps.is_available():
        return "Apple GPU"
    return "CPU" if device == "cpu" else None
