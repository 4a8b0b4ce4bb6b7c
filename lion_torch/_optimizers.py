"""The torch optimizers. Written by `python -m tools.generate`: do not edit."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import lion_core
from lion_core import Clip, NoDecay, Schedule
from lion_core._util.checks import DEFAULT

from ._optim.base import RuleOptimizer
from ._optim.evaluation import Evaluating

SlotDtype = torch.dtype | str | Mapping[str, torch.dtype | str] | None

__all__ = [
    "SGD",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lamb",
    "Lion",
    "Muon",
    "NAdam",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "ScheduleFreeAdamW",
    "Yogi",
]


class AdEMAMix(RuleOptimizer):
    """AdamW with a second, far slower momentum, with its authors' formula and defaults.

    `lion_core.AdEMAMix` describes the arguments and has the defaults. pytorch_optimizer's
    `t_alpha_beta3` is `alpha_warmup` and `beta3_warmup`. pytorch_optimizer's `weight_decouple=True`
    is `decay='decoupled'`.
    """

    _kind = lion_core.AdEMAMix

    def __init__(
        self,
        params: ParamsT,
        lr: float | Schedule | Tensor = DEFAULT,
        betas: tuple[float | Schedule, float | Schedule, float | Schedule] = DEFAULT,
        alpha: float | Schedule = DEFAULT,
        beta3_warmup: float | Schedule | None = DEFAULT,
        alpha_warmup: float | Schedule | None = DEFAULT,
        eps: float | Schedule = DEFAULT,
        weight_decay: float | Schedule = DEFAULT,
        *,
        like: str | None = None,
        eps_root: float | Schedule = DEFAULT,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float | Schedule = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        rounding: str = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        t_alpha_beta3: float | None = DEFAULT,
        weight_decouple: bool = DEFAULT,
    ) -> None:
        super().__init__(params, locals())


class Adadelta(RuleOptimizer):
    """Steps that take their size from the recent steps, with torch.optim's formula and defaults.

    `lion_core.Adadelta` describes the arguments and has the defaults. With `like="torch"` it
    computes what `torch.optim.Adadelta` does.
    """

    _kind = lion_core.Adadelta

    def __init__(
        self,
        params: ParamsT,
        lr: float | Schedule | Tensor = DEFAULT,
        rho: float | Schedule = DEFAULT,
        eps: float | Schedule = DEFAULT,
        weight_decay: float | Schedule = DEFAULT,
        *,
        like: str | None = None,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float | Schedule = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        rounding: str = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, locals())


class Adafactor(RuleOptimizer):
    """A second moment for each row and column only, with torch.optim's formula and defaults.

    `lion_core.Adafactor` describes the arguments and has the defaults. With `like="torch"` it
    computes what `torch.optim.Adafactor` does.
    """

    _kind = lion_core.Adafactor

    def __init__(
        self,
        params: ParamsT,
        lr: float | Schedule | Tensor = DEFAULT,
        beta2_decay: float | Schedule = DEFAULT,
        eps1: float | Schedule | None = DEFAULT,
        eps2: float | Schedule = DEFAULT,
        d: float | Schedule | None = DEFAULT,
        weight_decay: float | Schedule = DEFAULT,
        *,
        like: str | None = None,
        momentum: float | Schedule = DEFAULT,
        relative_step: bool = DEFAULT,
        warmup_init: bool = DEFAULT,
        scale_parameter: bool = DEFAULT,
        eps_in_max: bool = DEFAULT,
        factor: str = DEFAULT,
        min_dim_size_to_factor: int = DEFAULT,
        decay_scale: str = DEFAULT,
        decay_first: bool = DEFAULT,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float | Schedule = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        rounding: str = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        eps: tuple[float | None, float] = DEFAULT,
    ) -> None:
        super().__init__(params, locals())


class Adagrad(RuleOptimizer):
    """Steps that shrink with each weight's history of gradients, which suits rare features.

    `lion_core.Adagrad` describes the arguments and has the defaults. With `like="torch"` it
    computes what `torch.optim.Adagrad` does.
    """

    _kind = lion_core.Adagrad

    def __init__(
        self,
        params: ParamsT,
        lr: float | Schedule | Tensor = DEFAULT,
        lr_decay: float | Schedule = DEFAULT,
        weight_decay: float | Schedule = DEFAULT,
        *,
        like: str | None = None,
        initial_accumulator_value: float | Schedule = DEFAULT,
        eps: float | Schedule = DEFAULT,
        eps_in_root: bool = DEFAULT,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float | Schedule = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        rounding: str = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, locals())


class Adam(RuleOptimizer):
    """Adaptive moments, with torch.optim's formula and defaults. For weight decay, prefer AdamW.

    `lion_core.Adam` describes the arguments and has the defaults. With `like="torch"` it computes
    what `torch.optim.Adam` does. torch's `decoupled_weight_decay=True` is `decay='decoupled'`.
    """

    _kind = lion_core.Adam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Schedule | Tensor = DEFAULT,
        betas: tuple[float | Schedule, float | Schedule] = DEFAULT,
        eps: float | Schedule = DEFAULT,
        weight_decay: float | Schedule = DEFAULT,
        *,
        like: str | None = None,
        eps_in_root: bool = DEFAULT,
        eps_root: float | Schedule = DEFAULT,
        bias_correction: str = DEFAULT,
        amsgrad: bool = DEFAULT,
        amsgrad_correction: str = DEFAULT,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float | Schedule = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        rounding: str = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        decoupled_weight_decay: bool = DEFAULT,
    ) -> None:
        super().__init__(params, locals())


class AdamW(RuleOptimizer):
    """Adam with decoupled weight decay, 0.01 by default. It takes Adam's arguments.

    `lion_core.AdamW` describes the arguments and has the defaults. With `like="torch"` it computes
    what `torch.optim.AdamW` does.
    """

    _kind = lion_core.AdamW

    def __init__(
        self,
        params: ParamsT,
        lr: float | Schedule | Tensor = DEFAULT,
        betas: tuple[float | Schedule, float | Schedule] = DEFAULT,
        eps: float | Schedule = DEFAULT,
        weight_decay: float | Schedule = DEFAULT,
        *,
        like: str | None = None,
        eps_in_root: bool = DEFAULT,
        eps_root: float | Schedule = DEFAULT,
        bias_correction: str = DEFAULT,
        amsgrad: bool = DEFAULT,
        amsgrad_correction: str = DEFAULT,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float | Schedule = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        rounding: str = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, locals())


class Adamax(RuleOptimizer):
    """Adam with the largest recent gradient as its scale, with torch.optim's formula and defaults.

    `lion_core.Adamax` describes the arguments and has the defaults. With `like="torch"` it computes
    what `torch.optim.Adamax` does.
    """

    _kind = lion_core.Adamax

    def __init__(
        self,
        params: ParamsT,
        lr: float | Schedule | Tensor = DEFAULT,
        betas: tuple[float | Schedule, float | Schedule] = DEFAULT,
        eps: float | Schedule = DEFAULT,
        weight_decay: float | Schedule = DEFAULT,
        *,
        like: str | None = None,
        eps_in_max: bool = DEFAULT,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float | Schedule = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        rounding: str = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, locals())


class Lamb(RuleOptimizer):
    """Adam whose step is scaled to each tensor's own norm, for very large batches.

    `lion_core.Lamb` describes the arguments and has the defaults. timm's `decoupled_decay=True` is
    `decay='decoupled'`. timm's `always_adapt=True` is `trust_ratio='always'`.
    """

    _kind = lion_core.Lamb

    def __init__(
        self,
        params: ParamsT,
        lr: float | Schedule | Tensor = DEFAULT,
        betas: tuple[float | Schedule, float | Schedule] = DEFAULT,
        eps: float | Schedule = DEFAULT,
        weight_decay: float | Schedule = DEFAULT,
        *,
        like: str | None = None,
        eps_in_root: bool = DEFAULT,
        eps_root: float | Schedule = DEFAULT,
        bias_correction: str = DEFAULT,
        trust_ratio: str = DEFAULT,
        trust_clip: bool = DEFAULT,
        ratio_guard: str = DEFAULT,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float | Schedule = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        rounding: str = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        decoupled_decay: bool = DEFAULT,
        always_adapt: bool = DEFAULT,
    ) -> None:
        super().__init__(params, locals())


class Lion(RuleOptimizer):
    """Evolved sign momentum: every weight moves by the same amount, and there is one slot.

    `lion_core.Lion` describes the arguments and has the defaults. lion-pytorch's `cautious_factor`
    is `caution_factor`. lion-pytorch's `cautious_wd` is `cautious_decay`. lion-pytorch's
    `decoupled_weight_decay=True` is `decay_scale='relative'`. timm's `corrected_weight_decay=True`
    is `decay_scale='squared'`.
    """

    _kind = lion_core.Lion

    def __init__(
        self,
        params: ParamsT,
        lr: float | Schedule | Tensor = DEFAULT,
        betas: tuple[float | Schedule, float | Schedule] = DEFAULT,
        weight_decay: float | Schedule = DEFAULT,
        *,
        like: str | None = None,
        caution: bool = DEFAULT,
        caution_factor: float | Schedule = DEFAULT,
        caution_floor: float | Schedule = DEFAULT,
        cautious_decay: bool = DEFAULT,
        decay_scale: str = DEFAULT,
        reference_lr: float | Schedule | None = DEFAULT,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float | Schedule = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        rounding: str = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        cautious_factor: float = DEFAULT,
        cautious_wd: bool = DEFAULT,
        decoupled_weight_decay: bool = DEFAULT,
        corrected_weight_decay: bool = DEFAULT,
        use_triton: bool = DEFAULT,
    ) -> None:
        super().__init__(params, locals())


class Muon(RuleOptimizer):
    """Momentum made orthogonal, for matrices, with torch.optim's formula and defaults.

    `lion_core.Muon` describes the arguments and has the defaults. With `like="torch"` it computes
    what `torch.optim.Muon` does.
    """

    _kind = lion_core.Muon

    def __init__(
        self,
        params: ParamsT,
        lr: float | Schedule | Tensor = DEFAULT,
        weight_decay: float | Schedule = DEFAULT,
        momentum: float | Schedule = DEFAULT,
        nesterov: bool = DEFAULT,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] | str = DEFAULT,
        eps: float | Schedule = DEFAULT,
        ns_steps: int = DEFAULT,
        adjust_lr_fn: str = DEFAULT,
        *,
        like: str | None = None,
        target_rms: float | Schedule = DEFAULT,
        momentum_form: str = DEFAULT,
        eps_in_max: bool = DEFAULT,
        out_axes: int | Sequence[int] | None = DEFAULT,
        batch_axes: int | Sequence[int] | None = DEFAULT,
        precision: str = DEFAULT,
        split: int | Sequence[int] | None = DEFAULT,
        normuon_beta: float | Schedule | None = DEFAULT,
        infer_axes: bool = DEFAULT,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float | Schedule = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        rounding: str = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, locals())


class NAdam(RuleOptimizer):
    """Adam with Nesterov's momentum, with torch.optim's formula and defaults.

    `lion_core.NAdam` describes the arguments and has the defaults. With `like="torch"` it computes
    what `torch.optim.NAdam` does. torch's `decoupled_weight_decay=True` is `decay='decoupled'`.
    """

    _kind = lion_core.NAdam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Schedule | Tensor = DEFAULT,
        betas: tuple[float | Schedule, float | Schedule] = DEFAULT,
        eps: float | Schedule = DEFAULT,
        weight_decay: float | Schedule = DEFAULT,
        momentum_decay: float | Schedule = DEFAULT,
        *,
        like: str | None = None,
        momentum_schedule: str = DEFAULT,
        eps_root: float | Schedule = DEFAULT,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float | Schedule = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        rounding: str = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        decoupled_weight_decay: bool = DEFAULT,
    ) -> None:
        super().__init__(params, locals())


class Prodigy(RuleOptimizer):
    """AdamW that finds its own step size `d`, from how far the weights have come since `p0`.

    `lion_core.Prodigy` describes the arguments and has the defaults. prodigyopt's `decouple=False`
    is `decay='l2'`.
    """

    _kind = lion_core.Prodigy

    def __init__(
        self,
        params: ParamsT,
        lr: float | Schedule | Tensor = DEFAULT,
        betas: tuple[float | Schedule, float | Schedule] = DEFAULT,
        beta3: float | Schedule | None = DEFAULT,
        eps: float | Schedule = DEFAULT,
        weight_decay: float | Schedule = DEFAULT,
        *,
        like: str | None = None,
        use_bias_correction: bool = DEFAULT,
        safeguard_warmup: bool = DEFAULT,
        d0: float | Schedule = DEFAULT,
        d_coef: float | Schedule = DEFAULT,
        growth_rate: float | Schedule | None = DEFAULT,
        special_cases: bool = DEFAULT,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float | Schedule = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        rounding: str = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        decouple: bool = DEFAULT,
        fsdp_in_use: bool = DEFAULT,
        slice_p: int = DEFAULT,
    ) -> None:
        super().__init__(params, locals())


class RAdam(RuleOptimizer):
    """Adam with a warm-up of its own, with torch.optim's formula and defaults.

    `lion_core.RAdam` describes the arguments and has the defaults. With `like="torch"` it computes
    what `torch.optim.RAdam` does. torch's `decoupled_weight_decay=True` is `decay='decoupled'`.
    """

    _kind = lion_core.RAdam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Schedule | Tensor = DEFAULT,
        betas: tuple[float | Schedule, float | Schedule] = DEFAULT,
        eps: float | Schedule = DEFAULT,
        weight_decay: float | Schedule = DEFAULT,
        *,
        like: str | None = None,
        eps_in_root: bool = DEFAULT,
        eps_root: float | Schedule = DEFAULT,
        bias_correction: str = DEFAULT,
        threshold: float | Schedule = DEFAULT,
        nesterov: bool = DEFAULT,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float | Schedule = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        rounding: str = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        decoupled_weight_decay: bool = DEFAULT,
    ) -> None:
        super().__init__(params, locals())


class RMSprop(RuleOptimizer):
    """Gradients divided by their recent size, with torch.optim's formula and defaults.

    `lion_core.RMSprop` describes the arguments and has the defaults. With `like="torch"` it
    computes what `torch.optim.RMSprop` does.
    """

    _kind = lion_core.RMSprop

    def __init__(
        self,
        params: ParamsT,
        lr: float | Schedule | Tensor = DEFAULT,
        alpha: float | Schedule = DEFAULT,
        eps: float | Schedule = DEFAULT,
        weight_decay: float | Schedule = DEFAULT,
        *,
        like: str | None = None,
        momentum: float | Schedule = DEFAULT,
        centered: bool = DEFAULT,
        eps_in_root: bool = DEFAULT,
        initial_accumulator_value: float | Schedule = DEFAULT,
        lr_in_buffer: bool = DEFAULT,
        nesterov: bool = DEFAULT,
        bias_correction: bool = DEFAULT,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float | Schedule = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        rounding: str = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, locals())


class SGD(RuleOptimizer):
    """Gradient descent: plain, with momentum, or with Nesterov's momentum.

    `lion_core.SGD` describes the arguments and has the defaults. With `like="torch"` it computes
    what `torch.optim.SGD` does.
    """

    _kind = lion_core.SGD

    def __init__(
        self,
        params: ParamsT,
        lr: float | Schedule | Tensor = DEFAULT,
        momentum: float | Schedule = DEFAULT,
        dampening: float | Schedule = DEFAULT,
        weight_decay: float | Schedule = DEFAULT,
        *,
        like: str | None = None,
        nesterov: bool = DEFAULT,
        lr_in_buffer: bool = DEFAULT,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float | Schedule = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        rounding: str = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, locals())


class ScheduleFreeAdamW(Evaluating):
    """AdamW with an average in place of a schedule, so that a run may stop at any step.

    `lion_core.ScheduleFreeAdamW` describes the arguments and has the defaults.
    """

    _kind = lion_core.ScheduleFreeAdamW

    def __init__(
        self,
        params: ParamsT,
        lr: float | Schedule | Tensor = DEFAULT,
        betas: tuple[float | Schedule, float | Schedule] = DEFAULT,
        eps: float | Schedule = DEFAULT,
        weight_decay: float | Schedule = DEFAULT,
        warmup_steps: int = DEFAULT,
        r: float | Schedule = DEFAULT,
        weight_lr_power: float | Schedule = DEFAULT,
        *,
        like: str | None = None,
        warmup_from_zero: bool = DEFAULT,
        weight_lr: float | Schedule | None = DEFAULT,
        decayed: str = DEFAULT,
        interpolate: bool = DEFAULT,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float | Schedule = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        rounding: str = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, locals())


class Yogi(RuleOptimizer):
    """Adam with a second moment that changes additively, so that steps do not grow abruptly.

    `lion_core.Yogi` describes the arguments and has the defaults.
    """

    _kind = lion_core.Yogi

    def __init__(
        self,
        params: ParamsT,
        lr: float | Schedule | Tensor = DEFAULT,
        betas: tuple[float | Schedule, float | Schedule] = DEFAULT,
        eps: float | Schedule = DEFAULT,
        weight_decay: float | Schedule = DEFAULT,
        *,
        like: str | None = None,
        eps_in_root: bool = DEFAULT,
        eps_root: float | Schedule = DEFAULT,
        bias_correction: str = DEFAULT,
        initial_accumulator_value: float | Schedule = DEFAULT,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float | Schedule = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        rounding: str = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, locals())
