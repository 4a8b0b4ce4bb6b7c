"""Someone else's optimizer as a black box: building it, whatever its kind, for a `Driver`."""

import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import Parameter
from typing import Any

import numpy as np

from lion_core import Rule
from lion_core._util.lists import one_line

from ..arrays import Tensors
from ..drivers.base import Driver, Start
from ..drivers.reference import Function
from . import spelling

_FALLBACK_LR = 1e-3
#: The settings that torch's optimizers take for each group, with another value for each.
_OF_A_GROUP: dict[str, Callable[[float], float]] = {
    **dict.fromkeys(("lr", "betas", "momentum", "alpha", "rho"), lambda x: x / 2),
    "eps": lambda x: x + 0.01,
    "weight_decay": lambda x: x + 0.5,
}
_KINDS = (
    "a torch.optim.Optimizer class or a function from parameters to such an optimizer; a Keras "
    "optimizer class or an optax factory; or a NumPy function "
    "`step(params, grads, state, lr) -> (params, state)`"
)


class Target:
    """An optimizer class, factory or step function, with the arguments to build it from.

    Attributes:
        name: For messages.
        arguments: The rule's settings under the target's own names, or none without a rule, so
            that its own defaults hold. Only a required lr is then filled in, with 1e-3.
        settings: Our names of the settings that are among the arguments.
    """

    def __init__(self, target: Any, rule: Rule | None = None) -> None:
        """Raises TypeError for what is none of the known kinds. Builds nothing yet."""
        if not callable(target):
            raise TypeError(f"the target must be {_KINDS}; got a {type(target).__name__} instance")
        function = unbound(target)
        self.name = one_line(getattr(function, "__name__", type(function).__name__))
        self._target = target
        taken = spelling.parameters(target)
        self._lr_name = spelling.lr_name(taken)
        spelled = list(spelling.arguments(rule, taken)) if rule else []
        self.settings = [setting for setting, _, _ in spelled]
        self.arguments = {name: value for _, name, value in spelled}
        required = [name for name, about in taken.items() if about.default is Parameter.empty]
        # In optax, an lr of None leaves out the step against the gradient.
        unset = (Parameter.empty, None) if is_from_optax(target) else (Parameter.empty,)
        if self._lr_name and any(taken[self._lr_name].default is x for x in unset):
            self.arguments.setdefault(self._lr_name, _FALLBACK_LR)

        # What is left to fill tells the kinds apart.
        inputs = [name for name in required if name not in self.arguments]
        starts = {0: self._start_built, 1: self._start_torch, 3: self._start_function}
        if len(inputs) not in starts:
            raise TypeError(f"{self.name} needs {', '.join(inputs)}; the target must be {_KINDS}")
        self._start: Callable[[Tensors], Driver] = starts[len(inputs)]

    def start(self, params: Tensors) -> Driver:
        """A fresh run."""
        return self._start(params)

    def under(self, rule: Rule) -> "Target":
        return Target(self._target, rule)

    def in_groups(self, driver: Driver) -> Start | None:
        """Runs in which the first two tensors have groups of their own, around that of the rest.

        Those groups and the defaults get other settings than the `driver`'s only group has. None if
        the target takes no groups, as a function that sorts parameters into its own does not.
        """
        groups: Any = getattr(driver.optimizer, "param_groups", ())
        if len(groups) != 1:
            return None
        own = {name: x for name, x in groups[0].items() if name in _OF_A_GROUP}
        other = {name: _changed(x, _OF_A_GROUP[name]) for name, x in own.items()}
        # Some derive a constant from the lr that they are built with.
        defaults = {name: x for name, x in other.items() if name in self.arguments and name != "lr"}

        def grouped(tensors: list[Any]) -> list[Any]:
            parts = (tensors[:1], other), (tensors[2:], own), (tensors[1:2], other)
            return [{"params": part, **settings} for part, settings in parts]

        start: Start = functools.partial(self._start_torch, arrange=grouped, **defaults)
        if not isinstance(unbound(self._target), type):
            try:
                start({"first": np.ones(1), "last": np.ones(1), **driver.params()})
            except Exception:
                return None
        return start

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v!r}' for k, v in self.arguments.items())})"

    def _call(self, *inputs: Any, lr: float | None = None, **changed: Any) -> Any:
        changed |= {} if lr is None or self._lr_name is None else {self._lr_name: lr}
        return self._target(*inputs, **self.arguments | changed)

    def _start_function(self, params: Tensors) -> Driver:
        return Function(self._call, params, takes_lr=self._lr_name is not None)

    def _start_torch(self, params: Tensors, arrange: Any = list, **changed: Any) -> Driver:
        from ..drivers.torch import Optimizer

        def build(named: dict[str, Any]) -> Any:
            # Not every optimizer takes names, so give them only where the rule looks at them.
            pairs = self.arguments.get("no_decay") is not None
            optimizer = self._call(
                arrange([*(named.items() if pairs else named.values())]), **changed
            )
            if not hasattr(optimizer, "param_groups"):
                raise self._unknown(optimizer)
            return optimizer

        return Optimizer(build, params)

    def _start_built(self, params: Tensors) -> Driver:
        built = self._call()
        if hasattr(built, "init") and hasattr(built, "update"):
            from ..drivers.jax import Transformation

            takes_lr = self._lr_name is not None
            return Transformation(lambda lr: self._call(lr=lr), params, takes_lr)
        if is_subclass(type(built), "keras", "Optimizer"):
            from ..drivers.keras import Optimizer

            return Optimizer(built, params)
        raise self._unknown(built)

    def _unknown(self, built: Any) -> TypeError:
        return TypeError(f"it gave a {type(built).__name__}, but the target must be {_KINDS}")


def _changed(setting: Any, change: Callable[[float], float]) -> Any:
    if isinstance(setting, tuple | list):
        return tuple(_changed(each, change) for each in setting)
    return change(setting) if type(setting) in (int, float) else setting


def is_subclass(kind: Any, module: str, base: str) -> bool:
    """Without importing the framework: if it is not loaded, nothing derives from its classes."""
    loaded = sys.modules.get(module)
    return bool(loaded) and isinstance(kind, type) and issubclass(kind, getattr(loaded, base))


def describe(error: BaseException) -> str:
    """An exception with the place that raised it, and no traceback."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message, file = one_line(str(error).strip()), one_line(frame.filename)
    return f"{type(error).__name__}: {message} ({file}, line {frame.lineno})"


@contextmanager
def without_exits() -> Iterator[None]:
    """Around someone's code. Its `sys.exit(0)` would otherwise end our caller with success."""
    try:
        yield
    except SystemExit as error:
        raise TypeError(f"the optimizer's code exits the program: {describe(error)}") from error


def unbound(target: Any) -> Any:
    """What is inside any number of `partial`s."""
    return unbound(target.func) if isinstance(target, functools.partial) else target


def is_from_optax(target: Any) -> bool:
    return str(getattr(unbound(target), "__module__", "")).startswith("optax.")
