"""RMSprop."""

from dataclasses import KW_ONLY

from .. import extend as ex
from ..extend import Dialect, Slots, Symbol
from .libraries import KERAS, TIMM_DECOUPLED, TORCH
from .terms import average, descend, root

_TENSORFLOW_1 = {"alpha": 0.9, "eps_in_root": True, "lr_in_buffer": True}


class RMSprop(ex.Rule, name="RMSprop"):
    """Gradients divided by their recent size, with torch.optim's formula and defaults.

        v = alpha*v + (1-alpha)*g*g
        p = p - lr * g / (sqrt(v) + eps)

    Args:
        lr: About the size of a step.
        alpha: The decay rate of `v`.
        eps: Keeps the denominator from zero.
        weight_decay: Added to the gradient, unless `decay="decoupled"`.
        momentum: Sum the directions in a buffer, as SGD does.
        centered: Divide by the gradient's deviation from its running mean.
        eps_in_root: Use `sqrt(v + eps)`.
        initial_accumulator_value: Where `v` starts.
        lr_in_buffer: The lr scales what enters the momentum buffer, not what leaves it.
        nesterov: With `momentum`, look one step of it ahead.
        bias_correction: Divide `v`, and the running mean, by `1 - alpha**t`.

    Tieleman and Hinton, "Neural Networks for Machine Learning", lecture 6.5, 2012.
    """

    lr: float = 1e-2
    alpha: ex.DecayRate = 0.99
    eps: ex.NonNegative = 1e-8
    weight_decay: float = 0.0
    _: KW_ONLY
    decay = "l2"
    momentum: ex.Term[ex.Fraction] = 0.0
    centered: bool = False
    eps_in_root: bool = False
    initial_accumulator_value: ex.NonNegative = 0.0
    lr_in_buffer: bool = False
    nesterov: ex.Added[bool] = False
    bias_correction: ex.Added[bool] = False

    @property
    def slots(self) -> dict[str, ex.Slot]:
        slots = {"square_avg": ex.Slot(self.initial_accumulator_value, second_moment=True)}
        if self.momentum:
            slots["momentum_buffer"] = ex.Slot()
        if self.centered:
            slots["grad_avg"] = ex.Slot()
        return slots

    def update(self, p: Symbol, g: Symbol, s: Slots) -> Symbol:
        s.square_avg = average(s.square_avg, g * g, self.alpha)
        v = self._corrected(s.square_avg, s.step)
        if self.centered:
            s.grad_avg = average(s.grad_avg, g, self.alpha)
            mean = self._corrected(s.grad_avg, s.step)
            v = ex.maximum(v - mean * mean, self._least_variance(v))
        d = g / root(v, self.eps, self.eps_in_root)
        if self.lr_in_buffer:
            d = self.lr * d
        if self.momentum:
            b = s.momentum_buffer = self.momentum * s.momentum_buffer + d
            d = d + self.momentum * b if self.nesterov else b
        return -d if self.lr_in_buffer else descend(self, self.lr, d, p)

    def _least_variance(self, v: Symbol) -> Symbol | float:
        """Short averages are too noisy for a small one, whose root would give a huge step."""
        chosen = self.slot_dtype
        by_slot = (
            dict.fromkeys(self.slots, chosen) if isinstance(chosen, str) else dict(chosen or ())
        )
        dtypes = {by_slot.get("square_avg"), by_slot.get("grad_avg")}
        if "int8" in dtypes:
            return v / 8
        return v / 64 if dtypes & {"bfloat16", "float16"} and self.rounding == "stochastic" else 0

    def _corrected(self, x: Symbol, step: Symbol) -> Symbol:
        return x * (1 / (1 - self.alpha**step)) if self.bias_correction else x

    dialects = {
        "torch": Dialect(
            TORCH, "torch.optim.RMSprop", "lr alpha eps weight_decay momentum centered maximize"
        ),
        "optax": Dialect(
            _TENSORFLOW_1,
            "optax.rmsprop",
            "lr alpha eps initial_accumulator_value eps_in_root centered momentum "
            "* nesterov bias_correction",
            names={
                "alpha": "decay",
                "decay": "weight_decay_mode",  # In our factory, since optax has taken the name.
                "eps_in_root": "eps_in_sqrt",
                "initial_accumulator_value": "initial_scale",
            },
            states="ScaleByRmsState ScaleByRStdDevState TraceState "
            "ScaleByRmsWithCountState ScaleByRStdDevWithCountState",
            slots={"square_avg": "nu", "momentum_buffer": "trace", "grad_avg": "mu"},
        ),
        "keras": Dialect(
            KERAS | _TENSORFLOW_1 | {"eps": 1e-7},
            "keras.optimizers.RMSprop",
            "lr alpha momentum eps centered weight_decay",
            names={"alpha": "rho"},
            slots={
                "square_avg": "_velocities",
                "momentum_buffer": "_momentums",
                "grad_avg": "_average_gradients",
            },
        ),
        "timm": Dialect(
            TORCH | _TENSORFLOW_1 | {"eps": 1e-10, "initial_accumulator_value": 1.0},
            "timm.optim.RMSpropTF",
            "lr alpha eps weight_decay momentum centered lr_in_buffer",
            names={"lr_in_buffer": "lr_in_momentum"},
            options=TIMM_DECOUPLED,
        ),
        "tff": Dialect({"alpha": 0.9, "eps": 1e-7}),
    }
