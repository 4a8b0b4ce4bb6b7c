# Written by `python -m tools.generate`: do not edit.

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import ASGD as ASGD
from torch.optim import LBFGS as LBFGS
from torch.optim import Optimizer as Optimizer
from torch.optim import Rprop as Rprop
from torch.optim import SparseAdam as SparseAdam
from torch.optim import lr_scheduler as lr_scheduler
from torch.optim import swa_utils as swa_utils
from torch.optim import swap_in_optimizer_params_and_state as swap_in_optimizer_params_and_state
from torch.optim.optimizer import ParamsT

from lion_core._backend import Clip, NoDecay, Schedule

from .._optimizers import SlotDtype

class Adafactor(torch.optim.Adafactor):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.01,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 0.001),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        decay: str = "decoupled",
        schedule: Schedule | None = None,
        clip: Clip | None = None,
        clip_eps: float = 1e-06,
        no_decay: NoDecay | Sequence[str] | None = None,
        slot_dtype: SlotDtype = None,
        kahan: bool = False,
        rounding: str = "stochastic",
        momentum: float = 0.0,
        relative_step: bool = True,
        warmup_init: bool = False,
        scale_parameter: bool = True,
        eps_in_max: bool = True,
        factor: str = "last",
        min_dim_size_to_factor: int = 0,
        decay_scale: str = "lr",
        decay_first: bool = False,
    ) -> None: ...

class Adadelta(torch.optim.Adadelta):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-06,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        decay: str = "l2",
        schedule: Schedule | None = None,
        clip: Clip | None = None,
        clip_eps: float = 1e-06,
        no_decay: NoDecay | Sequence[str] | None = None,
        slot_dtype: SlotDtype = None,
        kahan: bool = False,
        rounding: str = "stochastic",
    ) -> None: ...

class Adagrad(torch.optim.Adagrad):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.01,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decay: str = "l2",
        schedule: Schedule | None = None,
        clip: Clip | None = None,
        clip_eps: float = 1e-06,
        no_decay: NoDecay | Sequence[str] | None = None,
        slot_dtype: SlotDtype = None,
        kahan: bool = False,
        rounding: str = "stochastic",
        eps_in_root: bool = False,
    ) -> None: ...

class Adam(torch.optim.Adam):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        schedule: Schedule | None = None,
        clip: Clip | None = None,
        clip_eps: float = 1e-06,
        no_decay: NoDecay | Sequence[str] | None = None,
        slot_dtype: SlotDtype = None,
        kahan: bool = False,
        rounding: str = "stochastic",
        eps_in_root: bool = False,
        eps_root: float = 0.0,
        bias_correction: str = "moments",
        amsgrad_correction: str = "after",
    ) -> None: ...

class Adamax(torch.optim.Adamax):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.002,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        decay: str = "l2",
        schedule: Schedule | None = None,
        clip: Clip | None = None,
        clip_eps: float = 1e-06,
        no_decay: NoDecay | Sequence[str] | None = None,
        slot_dtype: SlotDtype = None,
        kahan: bool = False,
        rounding: str = "stochastic",
        eps_in_max: bool = True,
    ) -> None: ...

class AdamW(torch.optim.AdamW):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decay: str = "decoupled",
        schedule: Schedule | None = None,
        clip: Clip | None = None,
        clip_eps: float = 1e-06,
        no_decay: NoDecay | Sequence[str] | None = None,
        slot_dtype: SlotDtype = None,
        kahan: bool = False,
        rounding: str = "stochastic",
        eps_in_root: bool = False,
        eps_root: float = 0.0,
        bias_correction: str = "moments",
        amsgrad_correction: str = "after",
    ) -> None: ...

class Muon(torch.optim.Muon):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-07,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        maximize: bool = False,
        decay: str = "decoupled",
        schedule: Schedule | None = None,
        clip: Clip | None = None,
        clip_eps: float = 1e-06,
        no_decay: NoDecay | Sequence[str] | None = None,
        slot_dtype: SlotDtype = None,
        kahan: bool = False,
        rounding: str = "stochastic",
        target_rms: float = 0.2,
        momentum_form: str = "average",
        eps_in_max: bool = True,
        out_axes: int | Sequence[int] | None = None,
        batch_axes: int | Sequence[int] | None = None,
    ) -> None: ...

class NAdam(torch.optim.NAdam):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.002,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        momentum_decay: float = 0.004,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        schedule: Schedule | None = None,
        clip: Clip | None = None,
        clip_eps: float = 1e-06,
        no_decay: NoDecay | Sequence[str] | None = None,
        slot_dtype: SlotDtype = None,
        kahan: bool = False,
        rounding: str = "stochastic",
        momentum_schedule: str = "rising",
        eps_root: float = 0.0,
    ) -> None: ...

class RAdam(torch.optim.RAdam):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        schedule: Schedule | None = None,
        clip: Clip | None = None,
        clip_eps: float = 1e-06,
        no_decay: NoDecay | Sequence[str] | None = None,
        slot_dtype: SlotDtype = None,
        kahan: bool = False,
        rounding: str = "stochastic",
        eps_in_root: bool = False,
        eps_root: float = 0.0,
        bias_correction: str = "lr",
        threshold: float = 5.0,
        nesterov: bool = False,
    ) -> None: ...

class RMSprop(torch.optim.RMSprop):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-08,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        decay: str = "l2",
        schedule: Schedule | None = None,
        clip: Clip | None = None,
        clip_eps: float = 1e-06,
        no_decay: NoDecay | Sequence[str] | None = None,
        slot_dtype: SlotDtype = None,
        kahan: bool = False,
        rounding: str = "stochastic",
        eps_in_root: bool = False,
        initial_accumulator_value: float = 0.0,
        lr_in_buffer: bool = False,
        nesterov: bool = False,
        bias_correction: bool = False,
    ) -> None: ...

class SGD(torch.optim.SGD):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        decay: str = "l2",
        schedule: Schedule | None = None,
        clip: Clip | None = None,
        clip_eps: float = 1e-06,
        no_decay: NoDecay | Sequence[str] | None = None,
        slot_dtype: SlotDtype = None,
        kahan: bool = False,
        rounding: str = "stochastic",
        lr_in_buffer: bool = False,
    ) -> None: ...
