"""Muon."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, Literal

import numpy as np

from .. import extend as ex
from ..extend import Dialect, Slots, Symbol
from .libraries import KERAS, TORCH
from .terms import average, descend, looking_ahead

_QUINTIC = (
    *(4.0848, -6.8946, 2.9270),
    *(3.9505, -6.3029, 2.6377),
    *(3.7418, -5.5913, 2.3037),
    *(2.8769, -3.1427, 1.2046),
    *(2.8366, -3.0525, 1.2012),
)
#: Amsel et al.'s rows, with their safety factor of 1.01.
_POLAR_EXPRESS = (
    *(8.237312490495555, -23.157747414558198, 16.680568411445915),
    *(4.082441999064835, -2.893047735332586, 0.5252849256975648),
    *(3.9263479922546582, -2.8547468034765298, 0.5318022422894988),
    *(3.2982187133085143, -2.424541981026706, 0.48632008358844075),
    *(2.2970369434552573, -1.63662558125903, 0.4002628455953627),
    *(1.8763805351440397, -1.2347896577722228, 0.35891887501668385),
    *(1.8564423485617974, -1.2132449880935525, 0.3568003487825883),
    *(1.8749994008682747, -1.2499988017229169, 0.3749994008546422),
)
_NORMUON_EPS = 1e-10
_MOST_PARTS = 128
_MOST_STEPS = 99  # As in torch.


class Muon(ex.Rule, name="Muon"):
    """Momentum made orthogonal, for matrices, with torch.optim's formula and defaults.

        m = momentum*m + (1-momentum)*g
        p = p - lr * (scale * orthogonalize(m) + weight_decay * p)

    `Partition.muon` gives a model's other tensors to AdamW.

    Args:
        lr: With the "original" scale, about the spectral norm of a step.
        weight_decay: Decoupled, and not multiplied by the scale.
        momentum: The decay rate of `m`.
        nesterov: Look one step of momentum ahead.
        ns_coefficients: `(a, b, c)` of the Newton-Schulz step, or a row for each step. The last row
            serves the remaining steps. "polar_express" stands for the rows of that method.
        eps: Keeps the norm that the iteration first divides by from zero.
        ns_steps: The number of Newton-Schulz steps.
        adjust_lr_fn: The scale: `sqrt(max(1, out/in))` for "original" or None, `sqrt(out/in)` for
            "rms_to_rms", `target_rms * sqrt(max(in, out))` for "match_rms_adamw", 1 for "none".
        target_rms: About the root mean square of a step over the lr, under "match_rms_adamw".
        momentum_form: "sum" adds the whole gradient to `m`. "corrected" removes the bias of `m`.
        eps_in_max: Divide by `maximum(norm, eps)`, or else by `norm + eps`.
        out_axes: The axes of a tensor that are its outputs. By default the first in torch and
            NumPy, and the last in JAX and Keras. All others are inputs, as in a convolution.
        batch_axes: Axes that are neither, but count separate matrices, as in stacked layers. A
            tensor with two axes is always one matrix.
        precision: Of the iteration's products, which are exact in both. "float32" stays about
            1e-3 from the libraries that multiply in it, and takes longer.
        split: The outputs are those of several fused matrices: so many equal ones, or with these
            proportions, such as `(4, 1, 1)` for queries, keys and values. Each has its own scale.
        normuon_beta: NorMuon: divide each output's step by its running root mean square, with this
            decay rate, and then give the matrix its norm back. 0.95 is usual.
        infer_axes: Where no axes are given, three axes of which the first is the shortest are a
            stack of matrices. In a `Partition`, a model that `from_rule` is given decides.

    Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024. Amsel et al.,
    "The Polar Express", 2025. Li et al., "NorMuon", 2025.
    """

    lr: float = 1e-3
    weight_decay: float = 0.1
    momentum: ex.Fraction = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, ...] = (3.4445, -4.775, 2.0315)
    eps: ex.NonNegative = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: Literal["original", "match_rms_adamw", "rms_to_rms", "none"] = "original"
    _: KW_ONLY
    target_rms: ex.NonNegative = 0.2
    momentum_form: Literal["average", "sum", "corrected"] = "average"
    eps_in_max: bool = True
    out_axes: ex.Axes = None
    batch_axes: ex.Axes = None
    precision: ex.Added[Literal["bfloat16", "float32"]] = "bfloat16"
    split: ex.Added[tuple[int, ...] | None] = None
    normuon_beta: ex.Added[ex.DecayRate | None] = None
    infer_axes: ex.Added[bool] = False

    @property
    def slots(self) -> dict[str, ex.Slot]:
        """A kernel's outputs are its rows in some frameworks, and its columns in others."""
        slots = {"momentum_buffer": ex.Slot()}
        if self.normuon_beta is None:
            return slots
        batch, rest = self._batch_and_rest()
        if self.out_axes:
            return slots | {"row_var": ex.Slot(axes=(*batch, *self.out_axes))}
        return slots | {
            "row_var": ex.Slot(axes=(*batch, *rest[:1]), twin="col_var"),
            "col_var": ex.Slot(axes=(*batch, *rest[-1:]), twin="row_var"),
        }

    def __post_init__(self) -> None:
        if self.adjust_lr_fn is None:
            object.__setattr__(self, "adjust_lr_fn", "original")
        if isinstance(self.ns_coefficients, str) and self.ns_coefficients == "polar_express":
            object.__setattr__(self, "ns_coefficients", _POLAR_EXPRESS)
        if type(self.split) is int and self.split <= _MOST_PARTS:
            object.__setattr__(self, "split", (1,) * self.split)
        if (rows := np.array(self.ns_coefficients, object)).shape[1:] == (3,):
            object.__setattr__(self, "ns_coefficients", tuple(rows.flat))
        super().__post_init__()
        if not self.ns_coefficients or len(self.ns_coefficients) % 3:
            raise ValueError("ns_coefficients must hold three numbers, or three for each step")
        if self.ns_steps > _MOST_STEPS:
            raise ValueError(f"ns_steps must be at most {_MOST_STEPS}, got {self.ns_steps}")
        if self.split is not None and not (0 < len(self.split) <= _MOST_PARTS and all(self.split)):
            raise ValueError(f"split must give 1 to {_MOST_PARTS} matrices, each a share above 0")
        if self.momentum_form == "corrected" and self.momentum == 1:
            raise ValueError('momentum must be below 1 with momentum_form="corrected"')

    def update(self, p: Symbol, g: Symbol, s: Slots) -> Symbol:
        outputs, inputs = self._matrix()
        flat = self.ns_coefficients
        rows = [flat[at : at + 3] for at in range(0, len(flat), 3)]
        steps = [rows[min(at, len(rows) - 1)] for at in range(self.ns_steps)]
        (height, width), split = self._sizes(), self.split or ()
        d = ex.orthogonalize(
            self._momentum(g, s),
            steps,
            self.eps,
            eps_in_max=self.eps_in_max,
            out_axes=outputs,
            in_axes=inputs,
            precision=self.precision,
            split=split,
            scales=[self._scale(height * share // sum(split), width) for share in split],
        )
        if self.normuon_beta is not None:
            d = self._normalized(d, s, self.normuon_beta)
        return descend(self, self.lr, d if split else self._scale(height, width) * d, p)

    def _normalized(self, d: Symbol, s: Slots, beta: float) -> Symbol:
        outputs, inputs = self._matrix()
        name = "row_var" if self.out_axes or self.output_axis == 0 else "col_var"
        variance = average(getattr(s, name), ex.mean(d * d, inputs), beta)
        setattr(s, name, variance)
        even, matrix = d / (ex.sqrt(variance) + _NORMUON_EPS), outputs + inputs
        return ex.norm(d, matrix) / (ex.norm(even, matrix) + _NORMUON_EPS) * even

    def _momentum(self, g: Symbol, s: Slots) -> Symbol:
        beta = self.momentum
        if self.momentum_form == "sum":
            m = s.momentum_buffer = beta * s.momentum_buffer + g
            return g + beta * m if self.nesterov else m
        m = s.momentum_buffer = average(s.momentum_buffer, g, beta)
        if self.momentum_form == "average":
            return average(m, g, beta) if self.nesterov else m
        return looking_ahead(m, g, beta, s.step) if self.nesterov else 1 / (1 - beta**s.step) * m

    def _scale(self, height: int, width: int) -> float:
        outputs, inputs = max(1, height), max(1, width)
        return {
            "original": math.sqrt(max(1, outputs / inputs)),
            "match_rms_adamw": self.target_rms * math.sqrt(max(outputs, inputs)),
            "rms_to_rms": math.sqrt(outputs / inputs),
            "none": 1.0,
        }[self.adjust_lr_fn]

    def _sizes(self) -> list[int]:
        return [math.prod(self.shape[at] for at in axes) for axes in self._matrix()]

    def _batch_and_rest(self) -> tuple[list[int], list[int]]:
        shape, given = self.shape, self.batch_axes or ()
        if self.infer_axes and not given and not self.out_axes and len(shape) == 3:
            given = (0,) if shape[0] == min(shape) else ()
        batch = sorted({at % len(shape) for at in given if len(shape) > 2})
        return batch, [at for at in range(len(shape)) if at not in batch]

    def _matrix(self) -> tuple[list[int], list[int]]:
        """The axes of the outputs and of the inputs."""
        rank = len(self.shape)
        given = [*(self.out_axes or ()), *(self.batch_axes or ())]
        if all(-rank <= at < rank for at in given):
            batch, rest = self._batch_and_rest()
            usual = rest[self.output_axis :][:1]
            outputs = [at % rank for at in self.out_axes] if self.out_axes else usual
            inputs = [at for at in rest if at not in outputs]
            if inputs and set(batch).isdisjoint(outputs):
                return outputs, inputs
        axes = f" with out_axes={self.out_axes} and batch_axes={self.batch_axes}" if given else ""
        raise ValueError(f"it is no matrix{axes}. Partition.muon gives such tensors to AdamW")

    @classmethod
    def _implied(cls, saved: Mapping[str, Any]) -> dict[str, Any]:
        """A run of ours from before there was a `precision` goes on with its own products."""
        older = {"precision": "float32"} if "momentum_form" in saved else {}
        return super()._implied(saved) | older

    dialects = {
        "torch": Dialect(
            TORCH,
            "torch.optim.Muon",
            "lr weight_decay momentum nesterov ns_coefficients eps ns_steps adjust_lr_fn",
            counts=None,
        ),
        "optax": Dialect(
            {
                "weight_decay": 0.0,
                "eps": 1e-8,
                "eps_in_max": False,
                "momentum_form": "corrected",
                "precision": "float32",
            },
            arguments="lr ns_coefficients ns_steps momentum eps weight_decay * nesterov",
            names={"ns_coefficients": "ns_coeffs", "momentum": "beta"},
            slots={"momentum_buffer": "mu"},
            states="MuonState",
        ),
        "keras": Dialect(
            KERAS
            | {
                "weight_decay": 0.004,
                "eps_in_max": False,
                "momentum_form": "sum",
                "precision": "float32",
                "adjust_lr_fn": "match_rms_adamw",
            },
            "keras.optimizers.Muon",
            "lr weight_decay * momentum ns_steps nesterov target_rms",
            names={"target_rms": "rms_rate", "eps": "eps"},  # Its `epsilon` is AdamW's.
            options={("adjust_lr_fn", "none"): {"rms_rate": None}},
            slots={"momentum_buffer": "momentums"},
        ),
        "timm": Dialect(
            TORCH
            | {
                "lr": 0.02,
                "weight_decay": 0.0,
                "nesterov": False,
                "ns_coefficients": _QUINTIC,
                "adjust_lr_fn": "match_rms_adamw",
            },
        ),
    }
