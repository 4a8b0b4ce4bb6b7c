"""One factory for each rule, with optax's arguments in optax's order, and then the rule's others.

The signatures are written out because `optax.inject_hyperparams` and editors read them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from jax.typing import DTypeLike
from optax import GradientTransformationExtraArgs

from lion_core import SGD, Adagrad, Adam, AdamW, Clip, Lamb, Lion, NoDecay, RMSprop, Schedule, Yogi
from lion_core._util.checks import DEFAULT

from ._engine.arguments import Scalar, ScalarOrSchedule, build

SlotDtype = DTypeLike | Mapping[str, DTypeLike] | None


def lion(
    learning_rate: ScalarOrSchedule = DEFAULT,
    b1: Scalar = DEFAULT,
    b2: Scalar = DEFAULT,
    mu_dtype: DTypeLike | None = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    mask: Any = None,
    like: str | None = None,
    caution: bool = DEFAULT,
    caution_factor: Scalar = DEFAULT,
    caution_floor: Scalar = DEFAULT,
    cautious_decay: bool = DEFAULT,
    decay_scale: str = DEFAULT,
    reference_lr: Scalar | None = DEFAULT,
    decay: str = DEFAULT,
    maximize: bool = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
) -> GradientTransformationExtraArgs:
    """Lion: every weight moves by the same amount, and there is one slot. See `lion_core.Lion`.

    It wants a learning rate 3 to 10 times smaller than AdamW's, and a weight decay as much larger.
    There is no decay by default; `like="optax"` has the 1e-3 of `optax.lion`.
    """
    return build(Lion, locals())


def lamb(
    learning_rate: ScalarOrSchedule = DEFAULT,
    b1: Scalar = DEFAULT,
    b2: Scalar = DEFAULT,
    eps: Scalar = DEFAULT,
    eps_root: Scalar = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    mask: Any = None,
    like: str | None = None,
    mu_dtype: DTypeLike | None = DEFAULT,
    eps_in_root: bool = DEFAULT,
    bias_correction: str = DEFAULT,
    trust_ratio: str = DEFAULT,
    trust_clip: bool = DEFAULT,
    ratio_guard: str = DEFAULT,
    decay: str = DEFAULT,
    maximize: bool = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
) -> GradientTransformationExtraArgs:
    """LAMB: Adam with a step scaled to each tensor's norm. See `lion_core.Lamb`.

    A tensor that `mask` leaves out keeps its trust ratio. One that `no_decay` matches loses it.
    """
    return build(Lamb, locals())


def sgd(
    learning_rate: ScalarOrSchedule = DEFAULT,
    momentum: Scalar | None = DEFAULT,
    nesterov: bool = DEFAULT,
    accumulator_dtype: DTypeLike | None = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    mask: Any = None,
    like: str | None = None,
    dampening: Scalar = DEFAULT,
    lr_in_buffer: bool = DEFAULT,
    decay: str = DEFAULT,
    maximize: bool = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
) -> GradientTransformationExtraArgs:
    """Gradient descent: plain, with momentum, or with Nesterov's. See `lion_core.SGD`."""
    return build(SGD, locals())


def yogi(
    learning_rate: ScalarOrSchedule = DEFAULT,
    b1: Scalar = DEFAULT,
    b2: Scalar = DEFAULT,
    eps: Scalar = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    mask: Any = None,
    like: str | None = None,
    mu_dtype: DTypeLike | None = DEFAULT,
    initial_accumulator_value: Scalar = DEFAULT,
    eps_in_root: bool = DEFAULT,
    eps_root: Scalar = DEFAULT,
    bias_correction: str = DEFAULT,
    decay: str = DEFAULT,
    maximize: bool = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
) -> GradientTransformationExtraArgs:
    """Yogi: Adam with a second moment that changes additively. See `lion_core.Yogi`.

    `like="optax"` corrects the bias as `optax.yogi` does.
    """
    return build(Yogi, locals())


def adagrad(
    learning_rate: ScalarOrSchedule = DEFAULT,
    initial_accumulator_value: Scalar = DEFAULT,
    eps: Scalar = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    mask: Any = None,
    like: str | None = None,
    lr_decay: Scalar = DEFAULT,
    eps_in_root: bool = DEFAULT,
    decay: str = DEFAULT,
    maximize: bool = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
) -> GradientTransformationExtraArgs:
    """Adagrad: steps shrink with each weight's history of gradients. See `lion_core.Adagrad`."""
    return build(Adagrad, locals())


def adam(
    learning_rate: ScalarOrSchedule = DEFAULT,
    b1: Scalar = DEFAULT,
    b2: Scalar = DEFAULT,
    eps: Scalar = DEFAULT,
    eps_root: Scalar = DEFAULT,
    mu_dtype: DTypeLike | None = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    mask: Any = None,
    like: str | None = None,
    amsgrad: bool = DEFAULT,
    eps_in_root: bool = DEFAULT,
    bias_correction: str = DEFAULT,
    decay: str = DEFAULT,
    maximize: bool = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
) -> GradientTransformationExtraArgs:
    """Adam, whose weight decay is added to the gradient. See `lion_core.Adam`."""
    return build(Adam, locals())


def adamw(
    learning_rate: ScalarOrSchedule = DEFAULT,
    b1: Scalar = DEFAULT,
    b2: Scalar = DEFAULT,
    eps: Scalar = DEFAULT,
    eps_root: Scalar = DEFAULT,
    mu_dtype: DTypeLike | None = DEFAULT,
    weight_decay: ScalarOrSchedule = DEFAULT,
    *,
    mask: Any = None,
    like: str | None = None,
    amsgrad: bool = DEFAULT,
    eps_in_root: bool = DEFAULT,
    bias_correction: str = DEFAULT,
    decay: str = DEFAULT,
    maximize: bool = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
) -> GradientTransformationExtraArgs:
    """Adam with decoupled weight decay. See `lion_core.AdamW`.

    The decay is 1e-2 by default; `like="optax"` has the 1e-4 of `optax.adamw`.
    """
    return build(AdamW, locals())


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
    mask: Any = None,
    like: str | None = None,
    lr_in_buffer: bool = DEFAULT,
    weight_decay_mode: str = DEFAULT,
    maximize: bool = DEFAULT,
    schedule: Schedule | None = DEFAULT,
    clip: Clip | None = DEFAULT,
    clip_eps: Scalar = DEFAULT,
    no_decay: NoDecay | Sequence[str] | None = DEFAULT,
    slot_dtype: SlotDtype = DEFAULT,
    kahan: bool = DEFAULT,
) -> GradientTransformationExtraArgs:
    """RMSprop: gradients divided by their recent size. See `lion_core.RMSprop`.

    The defaults are torch's; `like="optax"` has those of `optax.rmsprop`. As in optax, `decay` is
    the rate that `lion_core` calls `alpha`, so its switch `decay` is `weight_decay_mode` here.
    """
    return build(
        RMSprop,
        locals(),
        decay="alpha",
        initial_scale="initial_accumulator_value",
        eps_in_sqrt="eps_in_root",
        weight_decay_mode="decay",
    )
