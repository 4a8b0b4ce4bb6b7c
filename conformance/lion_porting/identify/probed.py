"""The optimizer under study: streams go in, and weights come out."""

import functools
from contextlib import suppress
from typing import Any

import numpy as np

from lion_conformance._common.arrays import Tensors
from lion_conformance._common.drivers.base import Driver
from lion_conformance._common.targets import spelling
from lion_conformance._common.targets.target import Target, describe, is_subclass
from lion_conformance._harness.vectors import streams
from lion_conformance._harness.vectors.streams import Shapes, Stream

from ..fit import Run, Step

#: Two vectors, which tell an exclusion from weight decay by name from one by rank.
SHAPES: Shapes = {**streams.SHAPES, "scale": streams.SHAPES["bias"]}


class Probed:
    """A target that is known to run.

    Attributes:
        dtype: "float64", which shows far more, unless the target only runs in "float32".
        takes_lr: Whether its lr can be changed from step to step.
        framework: That of its `Driver`.
        optimizer: Likewise. It has taken no step.
        given_lr: The lr that it was built with, if it has none of its own.
    """

    def __init__(self, target: Any) -> None:
        """Raises TypeError for what is no optimizer, or fails on its first step."""
        target, bound = _unbind_lr(_as_factory(target))
        self._target = Target(target)
        self.given_lr = None if bound else next(iter(self._target.arguments.values()), None)
        self._target.arguments |= bound
        self.name = self._target.name
        try:
            self._try("float64")
        except TypeError:
            self._try("float32")

    def _try(self, dtype: str) -> None:
        self.dtype = dtype
        stream = self.stream("trial", steps=1)
        driver = self.start(stream.params)
        self.takes_lr = driver.takes_lr
        self.framework = driver.framework
        self.optimizer = driver.optimizer
        self.run(stream)

    def stream(self, seed: str, **options: Any) -> Stream:
        return streams.random(seed, **{"shapes": SHAPES, "dtype": self.dtype, **options})

    def with_changing_lr(self, stream: Stream, lr: float) -> Stream:
        """The stream itself, if the lr cannot be changed."""
        return stream.with_changing_lr(lr) if self.takes_lr else stream

    def start(self, params: Tensors) -> "Guarded":
        return Guarded(self._target, params)

    def saved_state(self) -> Any:
        """After one step, or None if it cannot be saved."""
        stream = self.stream("trial", steps=1)
        with suppress(Exception):
            driver = self._target.start(stream.params)
            driver.step(next(iter(stream))[1], None)
            return driver.save()
        return None

    def run(self, stream: Stream) -> Run:
        driver = self.start(stream.params)
        return Run(stream.params, [driver.observe(grads, lr) for _, grads, lr in stream])


class Guarded(Driver):
    """A target's driver, whose failures become one clear TypeError."""

    def __init__(self, target: Target, params: Tensors) -> None:
        self._name, self._start = target.name, params
        try:
            self._driver = target.start(params)
        except Exception as error:
            raise TypeError(f"cannot build {target}: {describe(error)}") from error
        self.takes_lr = self._driver.takes_lr
        self.framework = self._driver.framework
        self.optimizer = self._driver.optimizer

    def observe(self, grads: Tensors, lr: float | None) -> Step:
        """Take a step, on a copy of the gradients, which the target may overwrite."""
        self.step({name: np.array(grad) for name, grad in grads.items()}, lr)
        return Step(grads, self.params(), lr)

    def step(self, grads: Tensors, lr: float | None) -> None:
        try:
            self._driver.step(grads, lr)
        except Exception as error:
            raise TypeError(f"{self._name} failed in a step: {describe(error)}") from error

    def skip(self, steps: int) -> bool:
        return self._driver.skip(steps)

    def params(self) -> Tensors:
        """No wider than they started: NumPy code easily turns float32 into float64."""
        params = self._driver.params()
        shapes = {name: param.shape for name, param in params.items()}
        if shapes != (expected := {name: start.shape for name, start in self._start.items()}):
            raise TypeError(f"{self._name} turned parameters of shapes {expected} into {shapes}")
        return {
            name: x.astype(self._start[name].dtype) if x.dtype == np.float64 else x
            for name, x in params.items()
        }


def _as_factory(target: Any) -> Any:
    """An optax transformation holds no state, so it serves as it is. Other instances do not."""
    if not callable(target) and hasattr(target, "init") and hasattr(target, "update"):

        def transformation() -> Any:
            return target

        return transformation
    if not callable(target) and (
        hasattr(target, "param_groups") or is_subclass(type(target), "keras", "Optimizer")
    ):
        raise TypeError(
            f"probing needs a fresh optimizer for each run, but got a {type(target).__name__} "
            "instance: pass its class, or a function or functools.partial that builds it"
        )
    return target


def _unbind_lr(target: Any) -> tuple[Any, dict[str, float]]:
    """Take a number for the lr out of a `partial`, so that the probes can change it."""
    if not isinstance(target, functools.partial):
        return target, {}
    name = spelling.lr_name(spelling.parameters(target.func))
    if name is None or not isinstance(target.keywords.get(name), float | int):
        return target, {}
    rest = {key: value for key, value in target.keywords.items() if key != name}
    return functools.partial(target.func, *target.args, **rest), {name: target.keywords[name]}
