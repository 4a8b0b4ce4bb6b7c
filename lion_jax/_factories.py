"""The optax factories. Written by `python -m tools.generate`: do not edit."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax.typing import DTypeLike
from optax import GradientTransformationExtraArgs

import lion_core
from lion_core import Clip, NoDecay, Schedule
from lion_core._util.checks import DEFAULT

from ._engine.arguments import Scalar, ScalarOrSchedule, build

SlotDtype = DTypeLike | Mapping[str, DTypeLike] | None

__all__ = [
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "ademamix",
    "lamb",
    "lion",
    "muon",
    "nadam",
    "prodigy",
    "radam",
    "rmsprop",
    "schedule_free_adamw",
    "sgd",
    "yogi",
]


def ademamix(
    learning_rate: ScalarOrSchedule = DEFAULT,
    b1: Scalar = DEFAULT,
    b2: Scalar = DEFAULT,
    b3: Scalar = DEFAULT,
    alpha: Scalar = DEFAULT,
    eps: Scalar = DEFAULT,
    eps_root: Scalar = DEFAULT,
    mu_dtype: DTypeLike | None = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    like: str | None = None,
    beta3_warmup: Scalar | None = DEFAULT,
    alpha_warmup: Scalar | None = DEFAULT,
    maximize: bool = DEFAULT,
    decay: str = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
    rounding: str = DEFAULT,
    mask: Any = None,
) -> GradientTransformationExtraArgs:
    """AdamW with a second, far slower momentum, with its authors' formula and defaults.

    `lion_core.AdEMAMix` describes the arguments and has the defaults. With `like="optax"` it
    computes what `optax.contrib.ademamix` does.
    """
    return build(lion_core.AdEMAMix, locals())


def adadelta(
    learning_rate: ScalarOrSchedule = DEFAULT,
    rho: Scalar = DEFAULT,
    eps: Scalar = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    like: str | None = None,
    maximize: bool = DEFAULT,
    decay: str = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
    rounding: str = DEFAULT,
    mask: Any = None,
) -> GradientTransformationExtraArgs:
    """Steps that take their size from the recent steps, with torch.optim's formula and defaults.

    `lion_core.Adadelta` describes the arguments and has the defaults. With `like="optax"` it
    computes what `optax.adadelta` does.
    """
    return build(lion_core.Adadelta, locals())


def adafactor(
    learning_rate: ScalarOrSchedule = DEFAULT,
    min_dim_size_to_factor: int = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    like: str | None = None,
    beta2_decay: Scalar = DEFAULT,
    eps: Scalar | None = DEFAULT,
    eps2: Scalar = DEFAULT,
    clipping_threshold: Scalar | None = DEFAULT,
    momentum: Scalar | None = DEFAULT,
    relative_step: bool = DEFAULT,
    warmup_init: bool = DEFAULT,
    multiply_by_parameter_scale: bool = DEFAULT,
    eps_in_max: bool = DEFAULT,
    factor: str = DEFAULT,
    decay_scale: str = DEFAULT,
    decay_first: bool = DEFAULT,
    maximize: bool = DEFAULT,
    decay: str = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
    rounding: str = DEFAULT,
    mask: Any = None,
) -> GradientTransformationExtraArgs:
    """A second moment for each row and column only, with torch.optim's formula and defaults.

    `lion_core.Adafactor` describes the arguments and has the defaults. With `like="optax"` it
    computes what optax does.
    """
    return build(lion_core.Adafactor, locals())


def adagrad(
    learning_rate: ScalarOrSchedule = DEFAULT,
    initial_accumulator_value: Scalar = DEFAULT,
    eps: Scalar = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    like: str | None = None,
    lr_decay: Scalar = DEFAULT,
    eps_in_root: bool = DEFAULT,
    maximize: bool = DEFAULT,
    decay: str = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
    rounding: str = DEFAULT,
    mask: Any = None,
) -> GradientTransformationExtraArgs:
    """Steps that shrink with each weight's history of gradients, which suits rare features.

    `lion_core.Adagrad` describes the arguments and has the defaults. With `like="optax"` it
    computes what `optax.adagrad` does.
    """
    return build(lion_core.Adagrad, locals())


def adam(
    learning_rate: ScalarOrSchedule = DEFAULT,
    b1: Scalar = DEFAULT,
    b2: Scalar = DEFAULT,
    eps: Scalar = DEFAULT,
    eps_root: Scalar = DEFAULT,
    mu_dtype: DTypeLike | None = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    like: str | None = None,
    eps_in_root: bool = DEFAULT,
    bias_correction: str = DEFAULT,
    amsgrad: bool = DEFAULT,
    amsgrad_correction: str = DEFAULT,
    maximize: bool = DEFAULT,
    decay: str = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
    rounding: str = DEFAULT,
    mask: Any = None,
) -> GradientTransformationExtraArgs:
    """Adaptive moments, with torch.optim's formula and defaults. For weight decay, prefer AdamW.

    `lion_core.Adam` describes the arguments and has the defaults. With `like="optax"` it computes
    what `optax.adam` does.
    """
    return build(lion_core.Adam, locals())


def adamw(
    learning_rate: ScalarOrSchedule = DEFAULT,
    b1: Scalar = DEFAULT,
    b2: Scalar = DEFAULT,
    eps: Scalar = DEFAULT,
    eps_root: Scalar = DEFAULT,
    mu_dtype: DTypeLike | None = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    like: str | None = None,
    eps_in_root: bool = DEFAULT,
    bias_correction: str = DEFAULT,
    amsgrad: bool = DEFAULT,
    amsgrad_correction: str = DEFAULT,
    maximize: bool = DEFAULT,
    decay: str = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
    rounding: str = DEFAULT,
    mask: Any = None,
) -> GradientTransformationExtraArgs:
    """Adam with decoupled weight decay, 0.01 by default. It takes Adam's arguments.

    `lion_core.AdamW` describes the arguments and has the defaults. With `like="optax"` it computes
    what `optax.adamw` does.
    """
    return build(lion_core.AdamW, locals())


def adamax(
    learning_rate: ScalarOrSchedule = DEFAULT,
    b1: Scalar = DEFAULT,
    b2: Scalar = DEFAULT,
    eps: Scalar = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    like: str | None = None,
    eps_in_max: bool = DEFAULT,
    mu_dtype: DTypeLike | None = DEFAULT,
    maximize: bool = DEFAULT,
    decay: str = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
    rounding: str = DEFAULT,
    mask: Any = None,
) -> GradientTransformationExtraArgs:
    """Adam with the largest recent gradient as its scale, with torch.optim's formula and defaults.

    `lion_core.Adamax` describes the arguments and has the defaults. With `like="optax"` it computes
    what `optax.adamax` does.
    """
    return build(lion_core.Adamax, locals())


def lamb(
    learning_rate: ScalarOrSchedule = DEFAULT,
    b1: Scalar = DEFAULT,
    b2: Scalar = DEFAULT,
    eps: Scalar = DEFAULT,
    eps_root: Scalar = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    like: str | None = None,
    eps_in_root: bool = DEFAULT,
    bias_correction: str = DEFAULT,
    trust_ratio: str = DEFAULT,
    trust_clip: bool = DEFAULT,
    ratio_guard: str = DEFAULT,
    mu_dtype: DTypeLike | None = DEFAULT,
    maximize: bool = DEFAULT,
    decay: str = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
    rounding: str = DEFAULT,
    mask: Any = None,
) -> GradientTransformationExtraArgs:
    """Adam whose step is scaled to each tensor's own norm, for very large batches.

    `lion_core.Lamb` describes the arguments and has the defaults. With `like="optax"` it computes
    what `optax.lamb` does.
    """
    return build(lion_core.Lamb, locals())


def lion(
    learning_rate: ScalarOrSchedule = DEFAULT,
    b1: Scalar = DEFAULT,
    b2: Scalar = DEFAULT,
    mu_dtype: DTypeLike | None = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    like: str | None = None,
    caution: bool = DEFAULT,
    caution_factor: Scalar = DEFAULT,
    caution_floor: Scalar = DEFAULT,
    cautious_decay: bool = DEFAULT,
    decay_scale: str = DEFAULT,
    reference_lr: Scalar | None = DEFAULT,
    maximize: bool = DEFAULT,
    decay: str = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
    rounding: str = DEFAULT,
    mask: Any = None,
) -> GradientTransformationExtraArgs:
    """Evolved sign momentum: every weight moves by the same amount, and there is one slot.

    `lion_core.Lion` describes the arguments and has the defaults. With `like="optax"` it computes
    what `optax.lion` does.
    """
    return build(lion_core.Lion, locals())


def muon(
    learning_rate: ScalarOrSchedule = DEFAULT,
    ns_coeffs: Sequence[float] | Sequence[Sequence[float]] | str = DEFAULT,
    ns_steps: int = DEFAULT,
    beta: Scalar | None = DEFAULT,
    eps: Scalar = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    like: str | None = None,
    nesterov: bool = DEFAULT,
    adjust_lr_fn: str = DEFAULT,
    target_rms: Scalar = DEFAULT,
    momentum_form: str = DEFAULT,
    eps_in_max: bool = DEFAULT,
    out_axes: int | Sequence[int] | None = DEFAULT,
    batch_axes: int | Sequence[int] | None = DEFAULT,
    precision: str = DEFAULT,
    split: int | Sequence[int] | None = DEFAULT,
    normuon_beta: Scalar | None = DEFAULT,
    infer_axes: bool = DEFAULT,
    accumulator_dtype: DTypeLike | None = DEFAULT,
    maximize: bool = DEFAULT,
    decay: str = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
    rounding: str = DEFAULT,
    mask: Any = None,
) -> GradientTransformationExtraArgs:
    """Momentum made orthogonal, for matrices, with torch.optim's formula and defaults.

    `lion_core.Muon` describes the arguments and has the defaults. With `like="optax"` it computes
    what optax does.
    """
    return build(lion_core.Muon, locals())


def nadam(
    learning_rate: ScalarOrSchedule = DEFAULT,
    b1: Scalar = DEFAULT,
    b2: Scalar = DEFAULT,
    eps: Scalar = DEFAULT,
    eps_root: Scalar = DEFAULT,
    mu_dtype: DTypeLike | None = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    like: str | None = None,
    momentum_decay: Scalar = DEFAULT,
    momentum_schedule: str = DEFAULT,
    maximize: bool = DEFAULT,
    decay: str = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
    rounding: str = DEFAULT,
    mask: Any = None,
) -> GradientTransformationExtraArgs:
    """Adam with Nesterov's momentum, with torch.optim's formula and defaults.

    `lion_core.NAdam` describes the arguments and has the defaults. With `like="optax"` it computes
    what `optax.nadam` does.
    """
    return build(lion_core.NAdam, locals())


def prodigy(
    learning_rate: ScalarOrSchedule = DEFAULT,
    betas: Scalar = DEFAULT,
    beta3: Scalar | None = DEFAULT,
    eps: Scalar = DEFAULT,
    estim_lr0: Scalar = DEFAULT,
    estim_lr_coef: Scalar = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    like: str | None = None,
    use_bias_correction: bool = DEFAULT,
    safeguard_warmup: bool = DEFAULT,
    growth_rate: Scalar | None = DEFAULT,
    special_cases: bool = DEFAULT,
    mu_dtype: DTypeLike | None = DEFAULT,
    maximize: bool = DEFAULT,
    decay: str = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
    rounding: str = DEFAULT,
    mask: Any = None,
) -> GradientTransformationExtraArgs:
    """AdamW that finds its own step size `d`, from how far the weights have come since `p0`.

    `lion_core.Prodigy` describes the arguments and has the defaults. With `like="optax"` it
    computes what `optax.contrib.prodigy` does.
    """
    return build(lion_core.Prodigy, locals())


def radam(
    learning_rate: ScalarOrSchedule = DEFAULT,
    b1: Scalar = DEFAULT,
    b2: Scalar = DEFAULT,
    eps: Scalar = DEFAULT,
    eps_root: Scalar = DEFAULT,
    threshold: Scalar = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    like: str | None = None,
    eps_in_root: bool = DEFAULT,
    bias_correction: str = DEFAULT,
    nesterov: bool = DEFAULT,
    mu_dtype: DTypeLike | None = DEFAULT,
    maximize: bool = DEFAULT,
    decay: str = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
    rounding: str = DEFAULT,
    mask: Any = None,
) -> GradientTransformationExtraArgs:
    """Adam with a warm-up of its own, with torch.optim's formula and defaults.

    `lion_core.RAdam` describes the arguments and has the defaults. With `like="optax"` it computes
    what `optax.radam` does.
    """
    return build(lion_core.RAdam, locals())


def rmsprop(
    learning_rate: ScalarOrSchedule = DEFAULT,
    decay: Scalar = DEFAULT,
    eps: Scalar = DEFAULT,
    initial_scale: Scalar = DEFAULT,
    eps_in_sqrt: bool = DEFAULT,
    centered: bool = DEFAULT,
    momentum: Scalar | None = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    like: str | None = None,
    lr_in_buffer: bool = DEFAULT,
    nesterov: bool = DEFAULT,
    bias_correction: bool = DEFAULT,
    maximize: bool = DEFAULT,
    weight_decay_mode: str = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
    rounding: str = DEFAULT,
    mask: Any = None,
) -> GradientTransformationExtraArgs:
    """Gradients divided by their recent size, with torch.optim's formula and defaults.

    `lion_core.RMSprop` describes the arguments and has the defaults. With `like="optax"` it
    computes what `optax.rmsprop` does.
    """
    return build(lion_core.RMSprop, locals())


def sgd(
    learning_rate: ScalarOrSchedule = DEFAULT,
    momentum: Scalar | None = DEFAULT,
    nesterov: bool = DEFAULT,
    accumulator_dtype: DTypeLike | None = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    like: str | None = None,
    dampening: Scalar = DEFAULT,
    lr_in_buffer: bool = DEFAULT,
    maximize: bool = DEFAULT,
    decay: str = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
    rounding: str = DEFAULT,
    mask: Any = None,
) -> GradientTransformationExtraArgs:
    """Gradient descent: plain, with momentum, or with Nesterov's momentum.

    `lion_core.SGD` describes the arguments and has the defaults. With `like="optax"` it computes
    what `optax.sgd` does.
    """
    return build(lion_core.SGD, locals())


def schedule_free_adamw(
    learning_rate: ScalarOrSchedule = DEFAULT,
    warmup_steps: int = DEFAULT,
    b1: Scalar = DEFAULT,
    b2: Scalar = DEFAULT,
    eps: Scalar = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    like: str | None = None,
    r: Scalar = DEFAULT,
    weight_lr_power: Scalar = DEFAULT,
    warmup_from_zero: bool = DEFAULT,
    weight_lr: Scalar | None = DEFAULT,
    decayed: str = DEFAULT,
    interpolate: bool = DEFAULT,
    state_dtype: DTypeLike | None = DEFAULT,
    maximize: bool = DEFAULT,
    decay: str = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
    rounding: str = DEFAULT,
    mask: Any = None,
) -> GradientTransformationExtraArgs:
    """AdamW with an average in place of a schedule, so that a run may stop at any step.

    `lion_core.ScheduleFreeAdamW` describes the arguments and has the defaults. With `like="optax"`
    it computes what `optax.contrib.schedule_free_adamw` does.
    """
    return build(lion_core.ScheduleFreeAdamW, locals())


def yogi(
    learning_rate: ScalarOrSchedule = DEFAULT,
    b1: Scalar = DEFAULT,
    b2: Scalar = DEFAULT,
    eps: Scalar = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    like: str | None = None,
    eps_in_root: bool = DEFAULT,
    eps_root: Scalar = DEFAULT,
    bias_correction: str = DEFAULT,
    initial_accumulator_value: Scalar = DEFAULT,
    mu_dtype: DTypeLike | None = DEFAULT,
    maximize: bool = DEFAULT,
    decay: str = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
    rounding: str = DEFAULT,
    mask: Any = None,
) -> GradientTransformationExtraArgs:
    """Adam with a second moment that changes additively, so that steps do not grow abruptly.

    `lion_core.Yogi` describes the arguments and has the defaults. With `like="optax"` it computes
    what `optax.yogi` does.
    """
    return build(lion_core.Yogi, locals())
