"""The backends, and the execution modes in which each can run a rule."""

import importlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from types import ModuleType

from lion_core._util.dtypes import working

from ..check.judge import judge
from ..check.outcome import Outcome
from ..vectors import Vector
from .drop_ins import call_for

#: As torch names them, so "cuda" is ROCm too.
DEVICES = ("cpu", "cuda", "mps")
_LEFT_TO_STOCK = r"(torch\.optim\.\w+|Keras) takes th|optax's own code runs"


@dataclass(frozen=True)
class Backend:
    """A framework.

    Attributes:
        driver: The module of `drivers` that has its `start` and `device_name`.
        needs: The modules that must be installed. The first is the one whose version is shown.
        keras: The backend that Keras has in its process.
    """

    name: str
    driver: str
    needs: tuple[str, ...]
    keras: str = "tensorflow"

    def load(self) -> ModuleType:
        """Imports the framework."""
        return importlib.import_module(f"..._common.drivers.{self.driver}", __package__)


@dataclass(frozen=True)
class Mode:
    """One row of the check's table.

    Attributes:
        options: For the driver's `start`.
        needs: Modules, beside the backend's.
        drop_in: The library whose drop-in module it runs, by the driver's `start_drop_in`.
    """

    backend: Backend
    name: str
    options: Mapping[str, bool] = field(default_factory=dict)
    devices: tuple[str, ...] = DEVICES
    needs: tuple[str, ...] = ()
    drop_in: str | None = None

    @property
    def label(self) -> str:
        return f"{self.backend.name}/{self.name}"

    def missing(self) -> str | None:
        """Why it cannot run here, if something is not installed."""
        for module in (*self.backend.needs, *self.needs):
            if find_spec(module) is None:
                extra = self.backend.name if self.backend.keras == "tensorflow" else module
                return f"{module} is not installed (it comes with the {extra!r} extra)"
        return None

    def run(self, vector: Vector, device: str = "cpu", identical: bool = False) -> Outcome:
        """Close is enough where we promise no more, unless `identical` is asked for."""
        precisions = {working(param.dtype.name) for param in vector.stream.params.values()}
        if device == "mps" and "float64" in precisions:
            return Outcome(vector.name, vector.catches, "not run", "mps has no float64")
        driver, close = self.backend.load(), device != "cpu" and not identical
        if self.drop_in is None:
            start = partial(driver.start, vector.rule, device=device, **self.options)
            return judge(start, vector, close=close)
        if isinstance(call := call_for(vector, self.drop_in), str):
            return Outcome(vector.name, vector.catches, "not run", call)
        with warnings.catch_warnings():  # Stock's own step would prove nothing.
            warnings.filterwarnings("error", _LEFT_TO_STOCK)
            start = partial(driver.start_drop_in, call.build, device=device)
            return judge(start, call.vector, close=close)


_NUMPY = Backend("numpy", "reference", ("numpy",))
_TORCH = Backend("torch", "torch", ("torch",))
_TENSORFLOW = Backend("tensorflow", "tensorflow", ("tensorflow", "keras"))
_JAX = Backend("jax", "jax", ("jax", "optax"))
_KERAS_JAX = Backend("keras-jax", "keras_jax", ("keras", "jax"), keras="jax")
_KERAS_TORCH = Backend("keras-torch", "keras", ("keras", "torch"), keras="torch")

MODES = {
    mode.label: mode
    for mode in (
        Mode(_NUMPY, "reference", devices=("cpu",)),
        Mode(_TORCH, "per-tensor", {"foreach": False, "fused": False}),
        Mode(_TORCH, "foreach", {"foreach": True, "fused": False}),
        Mode(_TORCH, "fused", {"fused": True}, devices=("cpu",), needs=("llvmlite",)),
        Mode(_TORCH, "triton", {"fused": True}, devices=("cuda",), needs=("triton",)),
        Mode(_TORCH, "drop-in", drop_in="torch"),
        Mode(_TENSORFLOW, "eager"),
        Mode(_TENSORFLOW, "graph", {"jit_compile": False}),
        Mode(_TENSORFLOW, "xla", {"jit_compile": True}, devices=("cpu", "cuda")),
        Mode(_TENSORFLOW, "functional", {"functional": True}),
        Mode(_TENSORFLOW, "drop-in", drop_in="keras"),
        Mode(_JAX, "eager", {"jit": False}),
        Mode(_JAX, "jit", {"jit": True}),
        Mode(_JAX, "step", {"jit": True, "step": True}),
        Mode(_JAX, "drop-in", drop_in="optax"),
        Mode(_KERAS_JAX, "jit", devices=("cpu",)),
        Mode(_KERAS_TORCH, "eager", devices=("cpu",)),
    )
}
BACKENDS = {mode.backend.name: mode.backend for mode in MODES.values()}
