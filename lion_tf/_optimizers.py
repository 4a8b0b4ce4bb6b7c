"""The Keras optimizers. Written by `python -m tools.generate`: do not edit."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import keras

import lion_core
from lion_core import Clip, NoDecay, Schedule
from lion_core._util.checks import DEFAULT

from ._keras.arguments import KerasOptions
from ._keras.own import RuleOptimizer

#: A number, a schedule of ours or of Keras's, or a function of no arguments.
LearningRate = float | Schedule | Callable[..., Any]
SlotDtype = Any

# Saved models name their optimizer as "lion_tf>Lion", so this is part of their format.
_serializable = keras.saving.register_keras_serializable(package="lion_tf")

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


@_serializable
class AdEMAMix(RuleOptimizer):
    """AdamW with a second, far slower momentum, with its authors' formula and defaults.

    `lion_core.AdEMAMix` describes the arguments and has the defaults.
    """

    _kind = lion_core.AdEMAMix

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        beta_1: float | Schedule = DEFAULT,
        beta_2: float | Schedule = DEFAULT,
        beta_3: float | Schedule = DEFAULT,
        alpha: float | Schedule = DEFAULT,
        beta3_warmup: float | Schedule | None = DEFAULT,
        alpha_warmup: float | Schedule | None = DEFAULT,
        epsilon: float | Schedule = DEFAULT,
        weight_decay: float | Schedule | None = DEFAULT,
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
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class Adadelta(RuleOptimizer):
    """Steps that take their size from the recent steps, with torch.optim's formula and defaults.

    `lion_core.Adadelta` describes the arguments and has the defaults. With `like="keras"` it
    computes what `keras.optimizers.Adadelta` does.
    """

    _kind = lion_core.Adadelta

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        rho: float | Schedule = DEFAULT,
        epsilon: float | Schedule = DEFAULT,
        weight_decay: float | Schedule | None = DEFAULT,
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
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class Adafactor(RuleOptimizer):
    """A second moment for each row and column only, with torch.optim's formula and defaults.

    `lion_core.Adafactor` describes the arguments and has the defaults. With `like="keras"` it
    computes what `keras.optimizers.Adafactor` does.
    """

    _kind = lion_core.Adafactor

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        beta_2_decay: float | Schedule = DEFAULT,
        epsilon_1: float | Schedule | None = DEFAULT,
        epsilon_2: float | Schedule = DEFAULT,
        clip_threshold: float | Schedule | None = DEFAULT,
        weight_decay: float | Schedule | None = DEFAULT,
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
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class Adagrad(RuleOptimizer):
    """Steps that shrink with each weight's history of gradients, which suits rare features.

    `lion_core.Adagrad` describes the arguments and has the defaults. With `like="keras"` it
    computes what `keras.optimizers.Adagrad` does.
    """

    _kind = lion_core.Adagrad

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        initial_accumulator_value: float | Schedule = DEFAULT,
        epsilon: float | Schedule = DEFAULT,
        weight_decay: float | Schedule | None = DEFAULT,
        *,
        like: str | None = None,
        lr_decay: float | Schedule = DEFAULT,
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
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class Adam(RuleOptimizer):
    """Adaptive moments, with torch.optim's formula and defaults. For weight decay, prefer AdamW.

    `lion_core.Adam` describes the arguments and has the defaults. With `like="keras"` it computes
    what `keras.optimizers.Adam` does.
    """

    _kind = lion_core.Adam

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        beta_1: float | Schedule = DEFAULT,
        beta_2: float | Schedule = DEFAULT,
        epsilon: float | Schedule = DEFAULT,
        amsgrad: bool = DEFAULT,
        weight_decay: float | Schedule | None = DEFAULT,
        *,
        like: str | None = None,
        eps_in_root: bool = DEFAULT,
        eps_root: float | Schedule = DEFAULT,
        bias_correction: str = DEFAULT,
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
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class AdamW(RuleOptimizer):
    """Adam with decoupled weight decay, 0.01 by default. It takes Adam's arguments.

    `lion_core.AdamW` describes the arguments and has the defaults. With `like="keras"` it computes
    what `keras.optimizers.AdamW` does.
    """

    _kind = lion_core.AdamW

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        weight_decay: float | Schedule | None = DEFAULT,
        *,
        like: str | None = None,
        beta_1: float | Schedule = DEFAULT,
        beta_2: float | Schedule = DEFAULT,
        epsilon: float | Schedule = DEFAULT,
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
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class Adamax(RuleOptimizer):
    """Adam with the largest recent gradient as its scale, with torch.optim's formula and defaults.

    `lion_core.Adamax` describes the arguments and has the defaults. With `like="keras"` it computes
    what `keras.optimizers.Adamax` does.
    """

    _kind = lion_core.Adamax

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        beta_1: float | Schedule = DEFAULT,
        beta_2: float | Schedule = DEFAULT,
        epsilon: float | Schedule = DEFAULT,
        weight_decay: float | Schedule | None = DEFAULT,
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
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class Lamb(RuleOptimizer):
    """Adam whose step is scaled to each tensor's own norm, for very large batches.

    `lion_core.Lamb` describes the arguments and has the defaults. With `like="keras"` it computes
    what `keras.optimizers.Lamb` does.
    """

    _kind = lion_core.Lamb

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        beta_1: float | Schedule = DEFAULT,
        beta_2: float | Schedule = DEFAULT,
        epsilon: float | Schedule = DEFAULT,
        weight_decay: float | Schedule | None = DEFAULT,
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
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class Lion(RuleOptimizer):
    """Evolved sign momentum: every weight moves by the same amount, and there is one slot.

    `lion_core.Lion` describes the arguments and has the defaults. With `like="keras"` it computes
    what `keras.optimizers.Lion` does.
    """

    _kind = lion_core.Lion

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        beta_1: float | Schedule = DEFAULT,
        beta_2: float | Schedule = DEFAULT,
        weight_decay: float | Schedule | None = DEFAULT,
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
        lr: LearningRate = DEFAULT,
        betas: tuple[float, float] = DEFAULT,
        use_triton: bool = False,
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class Muon(RuleOptimizer):
    """Momentum made orthogonal, for matrices, with torch.optim's formula and defaults.

    `lion_core.Muon` describes the arguments and has the defaults. With `like="keras"` it computes
    what `keras.optimizers.Muon` does.
    """

    _kind = lion_core.Muon

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        weight_decay: float | Schedule | None = DEFAULT,
        *,
        like: str | None = None,
        momentum: float | Schedule = DEFAULT,
        nesterov: bool = DEFAULT,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] | str = DEFAULT,
        eps: float | Schedule = DEFAULT,
        ns_steps: int = DEFAULT,
        adjust_lr_fn: str = DEFAULT,
        rms_rate: float | Schedule = DEFAULT,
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
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class NAdam(RuleOptimizer):
    """Adam with Nesterov's momentum, with torch.optim's formula and defaults.

    `lion_core.NAdam` describes the arguments and has the defaults. With `like="keras"` it computes
    what `keras.optimizers.Nadam` does.
    """

    _kind = lion_core.NAdam

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        beta_1: float | Schedule = DEFAULT,
        beta_2: float | Schedule = DEFAULT,
        epsilon: float | Schedule = DEFAULT,
        weight_decay: float | Schedule | None = DEFAULT,
        *,
        like: str | None = None,
        momentum_decay: float | Schedule = DEFAULT,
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
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class Prodigy(RuleOptimizer):
    """AdamW that finds its own step size `d`, from how far the weights have come since `p0`.

    `lion_core.Prodigy` describes the arguments and has the defaults.
    """

    _kind = lion_core.Prodigy

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        beta_1: float | Schedule = DEFAULT,
        beta_2: float | Schedule = DEFAULT,
        beta3: float | Schedule | None = DEFAULT,
        epsilon: float | Schedule = DEFAULT,
        weight_decay: float | Schedule | None = DEFAULT,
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
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class RAdam(RuleOptimizer):
    """Adam with a warm-up of its own, with torch.optim's formula and defaults.

    `lion_core.RAdam` describes the arguments and has the defaults.
    """

    _kind = lion_core.RAdam

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        beta_1: float | Schedule = DEFAULT,
        beta_2: float | Schedule = DEFAULT,
        epsilon: float | Schedule = DEFAULT,
        weight_decay: float | Schedule | None = DEFAULT,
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
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class RMSprop(RuleOptimizer):
    """Gradients divided by their recent size, with torch.optim's formula and defaults.

    `lion_core.RMSprop` describes the arguments and has the defaults. With `like="keras"` it
    computes what `keras.optimizers.RMSprop` does.
    """

    _kind = lion_core.RMSprop

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        rho: float | Schedule = DEFAULT,
        momentum: float | Schedule = DEFAULT,
        epsilon: float | Schedule = DEFAULT,
        centered: bool = DEFAULT,
        weight_decay: float | Schedule | None = DEFAULT,
        *,
        like: str | None = None,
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
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class SGD(RuleOptimizer):
    """Gradient descent: plain, with momentum, or with Nesterov's momentum.

    `lion_core.SGD` describes the arguments and has the defaults. With `like="keras"` it computes
    what `keras.optimizers.SGD` does.
    """

    _kind = lion_core.SGD

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        momentum: float | Schedule = DEFAULT,
        nesterov: bool = DEFAULT,
        weight_decay: float | Schedule | None = DEFAULT,
        *,
        like: str | None = None,
        dampening: float | Schedule = DEFAULT,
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
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class ScheduleFreeAdamW(RuleOptimizer):
    """AdamW with an average in place of a schedule, so that a run may stop at any step.

    `lion_core.ScheduleFreeAdamW` describes the arguments and has the defaults. With `like="keras"`
    it computes what `keras.optimizers.ScheduleFreeAdamW` does.
    """

    _kind = lion_core.ScheduleFreeAdamW

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        beta_1: float | Schedule = DEFAULT,
        beta_2: float | Schedule = DEFAULT,
        epsilon: float | Schedule = DEFAULT,
        warmup_steps: int = DEFAULT,
        weight_decay: float | Schedule | None = DEFAULT,
        *,
        like: str | None = None,
        r: float | Schedule = DEFAULT,
        weight_lr_power: float | Schedule = DEFAULT,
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
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class Yogi(RuleOptimizer):
    """Adam with a second moment that changes additively, so that steps do not grow abruptly.

    `lion_core.Yogi` describes the arguments and has the defaults.
    """

    _kind = lion_core.Yogi

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        beta_1: float | Schedule = DEFAULT,
        beta_2: float | Schedule = DEFAULT,
        epsilon: float | Schedule = DEFAULT,
        weight_decay: float | Schedule | None = DEFAULT,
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
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())
