"""Adafactor."""

from dataclasses import KW_ONLY
from typing import Literal

from .. import extend as ex
from ..extend import Dialect, Slots, Symbol
from .libraries import KERAS, TORCH
from .terms import average, decayed

_ADDED = {"eps1": 1e-30, "eps_in_max": False}


class Adafactor(ex.Rule, name="Adafactor"):
    """A second moment for each row and column only, with torch.optim's formula and defaults.

        r, c = moving averages of mean(g*g) over each row, and over each column
        u = g / sqrt(r * c / mean(r))
        p = p - min(lr, 1/sqrt(t)) * max(eps2, rms(p)) * u / max(1, rms(u)/d)

    Args:
        lr: The size of a step, as a share of the parameter's.
        beta2_decay: The averages forget at the rate `t**beta2_decay`.
        eps1: Keeps the denominator from zero. By default the working precision's epsilon.
        eps2: The smallest size that a parameter is taken to have.
        d: The largest root mean square of `u`, or None for no limit.
        weight_decay: Decoupled, and multiplied as `decay_scale` says.
        momentum: Take a moving average of the steps, in a slot of the parameter's size.
        relative_step: Limit the lr to `1/sqrt(t)`.
        warmup_init: Multiply the lr by `t/10000` before that limit.
        scale_parameter: Multiply by the parameter's size.
        eps_in_max: `eps1` is a floor of the denominator, or else added to `g*g`.
        factor: Which two axes are rows and columns: the "last", the "largest", or "none".
        min_dim_size_to_factor: A tensor with fewer rows or columns has a whole second moment.
        decay_scale: What multiplies the decay: the "lr", the whole "step" size, or "none".
        decay_first: Measure the parameter's size after the decay.

    Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost", 2018.
    """

    lr: float = 1e-2
    beta2_decay: float = -0.8
    eps1: ex.NonNegative | None = None
    eps2: ex.NonNegative = 1e-3
    d: ex.Positive | None = 1.0
    weight_decay: float = 0.0
    _: KW_ONLY
    momentum: ex.Term[ex.Fraction] = 0.0
    relative_step: bool = True
    warmup_init: bool = False
    scale_parameter: bool = True
    eps_in_max: bool = True
    factor: Literal["last", "largest", "none"] = "last"
    min_dim_size_to_factor: int = 0
    decay_scale: Literal["lr", "step", "none"] = "lr"
    decay_first: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta2_decay > 0:
            raise ValueError(f"beta2_decay must be at most 0, got {self.beta2_decay}")

    @property
    def slots(self) -> dict[str, ex.Slot]:
        slots = {"variance": ex.Slot(second_moment=True)}
        if pair := self._factored():
            rows, columns = (tuple({*range(len(self.shape))} - {axis}) for axis in pair)
            slots = {
                "row_var": ex.Slot(axes=rows, twin="col_var"),
                "col_var": ex.Slot(axes=columns, twin="row_var"),
            }
        return slots | ({"exp_avg": ex.Slot()} if self.momentum else {})

    def update(self, p: Symbol, g: Symbol, s: Slots) -> Symbol:
        u = self._normalized(g, s)
        size = self._step_size(p, s.step)
        step = (size if self.d is None else size / ex.maximum(1, ex.rms(u) / self.d)) * u
        if self.momentum:
            step = s.exp_avg = average(s.exp_avg, step, self.momentum)
        if self.decay == "decoupled":
            scale = {"lr": self.lr, "step": size, "none": 1}[self.decay_scale]
            step = decayed(self, step, scale * self.weight_decay * p)
        return -step

    def _normalized(self, g: Symbol, s: Slots) -> Symbol:
        """Rows and columns enter alike, so that a transposed tensor gets the same values."""
        beta = 1 - s.step**self.beta2_decay
        eps = self.machine_eps if self.eps1 is None else self.eps1

        def moved(old: Symbol, square: Symbol) -> Symbol:
            return average(old, square if self.eps_in_max else square + eps, beta)

        if not (pair := self._factored()):
            s.variance = moved(s.variance, g * g)
            root = ex.sqrt(s.variance)
            return g / (ex.maximum(root, eps) if self.eps_in_max else root)
        r = s.row_var = moved(s.row_var, ex.mean(g * g, pair[0]))
        c = s.col_var = moved(s.col_var, ex.mean(g * g, pair[1]))
        mean = 0.5 * ex.mean(r, pair[1]) + 0.5 * ex.mean(c, pair[0])
        share = ex.sqrt(ex.sqrt(ex.maximum(mean, eps) if self.eps_in_max else mean))
        inverse = (share / ex.sqrt(r)) * (share / ex.sqrt(c))
        return g * (ex.minimum(inverse, 1 / eps) if self.eps_in_max else inverse)

    def _step_size(self, p: Symbol, t: Symbol) -> Symbol | float:
        lr = self.lr * (1e-4 * t) if self.warmup_init else self.lr
        if self.relative_step:
            lr = ex.minimum(lr, 1 / ex.sqrt(t))
        if not self.scale_parameter:
            return lr
        size = ex.rms(p)
        if self.decay_first and self.decay == "decoupled":
            size = size * ex.abs(1 - self.lr * self.weight_decay)
        return lr * ex.maximum(size, self.eps2)

    def _factored(self) -> tuple[int, int] | None:
        """The axis that `row_var` is a mean over, and that of `col_var`."""
        shape, axes = self.shape, list(range(len(self.shape)))
        if self.factor == "largest":
            axes.sort(key=lambda axis: shape[axis])
        if self.factor == "none" or len(axes) < 2:
            return None
        large = min(shape[axes[-1]], shape[axes[-2]]) >= self.min_dim_size_to_factor
        return (axes[-1], axes[-2]) if large else None

    dialects = {
        "torch": Dialect(
            TORCH, "torch.optim.Adafactor", "lr beta2_decay eps1 eps2 d weight_decay maximize"
        ),
        "optax": Dialect(
            _ADDED
            | {
                "relative_step": False,
                "factor": "largest",
                "min_dim_size_to_factor": 128,
                "decay_scale": "none",
            },
            arguments="lr min_dim_size_to_factor * scale_parameter d momentum eps1",
            names={
                "scale_parameter": "multiply_by_parameter_scale",
                "d": "clipping_threshold",
                "eps1": "eps",
            },
            slots={"row_var": "v_row", "col_var": "v_col", "variance": "v", "exp_avg": "ema"},
            states="FactoredState EmaState",
        ),
        "keras": Dialect(
            KERAS | _ADDED | {"decay_first": True},
            "keras.optimizers.Adafactor",
            "lr beta2_decay eps1 eps2 d * weight_decay",
            names={
                "beta2_decay": "beta_2_decay",
                "eps1": "epsilon_1",
                "eps2": "epsilon_2",
                "d": "clip_threshold",
            },
            slots={"row_var": "_r", "col_var": "_c", "variance": "_v"},
        ),
        "transformers": Dialect(TORCH | _ADDED | {"decay_scale": "step"}),
    }
