"""The eight optimizers. Each is only a signature, with positional arguments in Keras's order."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import keras

import lion_core
from lion_core import Clip, NoDecay, Rule, Schedule
from lion_core._rule import check_rule
from lion_core._util.checks import DEFAULT

from ._keras.arguments import KerasOptions, from_older_lion, to_arguments
from ._keras.optimizer import RuleOptimizer

#: A number, a `keras.optimizers.schedules.LearningRateSchedule`, or a function of no arguments.
LearningRate = float | Callable[..., Any]

# Saved models name their optimizer as "lion_tf>Lion", so this is part of their format.
_serializable = keras.saving.register_keras_serializable(package="lion_tf")


@_serializable
class Lion(RuleOptimizer):
    """`lion_core.Lion` for Keras. Take an lr 3 to 10 times smaller than AdamW's.

    `lr`, `betas` and `use_triton=False` are accepted for scripts that were written for older
    TensorFlow ports of Lion.
    """

    _kind = lion_core.Lion

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        beta_1: float = DEFAULT,
        beta_2: float = DEFAULT,
        weight_decay: float | None = DEFAULT,
        *,
        caution: bool = DEFAULT,
        caution_factor: float = DEFAULT,
        caution_floor: float = DEFAULT,
        cautious_decay: bool = DEFAULT,
        decay_scale: str = DEFAULT,
        reference_lr: float | None = DEFAULT,
        like: str | None = None,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: Any = DEFAULT,
        kahan: bool = DEFAULT,
        lr: LearningRate = DEFAULT,
        betas: tuple[float, float] = DEFAULT,
        use_triton: bool = False,
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(from_older_lion(locals()))


@_serializable
class Lamb(RuleOptimizer):
    """`lion_core.Lamb` for Keras: Adam, with each step scaled to its tensor's norm."""

    _kind = lion_core.Lamb

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        beta_1: float = DEFAULT,
        beta_2: float = DEFAULT,
        epsilon: float = DEFAULT,
        weight_decay: float | None = DEFAULT,
        *,
        eps_in_root: bool = DEFAULT,
        eps_root: float = DEFAULT,
        bias_correction: str = DEFAULT,
        trust_ratio: str = DEFAULT,
        trust_clip: bool = DEFAULT,
        ratio_guard: str = DEFAULT,
        like: str | None = None,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: Any = DEFAULT,
        kahan: bool = DEFAULT,
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class SGD(RuleOptimizer):
    """`lion_core.SGD` for Keras: plain, with momentum, or with Nesterov's momentum."""

    _kind = lion_core.SGD

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        momentum: float = DEFAULT,
        nesterov: bool = DEFAULT,
        weight_decay: float | None = DEFAULT,
        *,
        dampening: float = DEFAULT,
        lr_in_buffer: bool = DEFAULT,
        like: str | None = None,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: Any = DEFAULT,
        kahan: bool = DEFAULT,
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class Yogi(RuleOptimizer):
    """`lion_core.Yogi` for Keras: Adam, with a second moment that changes additively."""

    _kind = lion_core.Yogi

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        beta_1: float = DEFAULT,
        beta_2: float = DEFAULT,
        epsilon: float = DEFAULT,
        weight_decay: float | None = DEFAULT,
        *,
        initial_accumulator_value: float = DEFAULT,
        eps_in_root: bool = DEFAULT,
        eps_root: float = DEFAULT,
        bias_correction: str = DEFAULT,
        like: str | None = None,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: Any = DEFAULT,
        kahan: bool = DEFAULT,
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class Adagrad(RuleOptimizer):
    """`lion_core.Adagrad` for Keras: steps that shrink with each weight's gradients so far."""

    _kind = lion_core.Adagrad

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        initial_accumulator_value: float = DEFAULT,
        epsilon: float = DEFAULT,
        weight_decay: float | None = DEFAULT,
        *,
        lr_decay: float = DEFAULT,
        eps_in_root: bool = DEFAULT,
        like: str | None = None,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: Any = DEFAULT,
        kahan: bool = DEFAULT,
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class Adam(RuleOptimizer):
    """`lion_core.Adam` for Keras. The formula is torch.optim's, unless `like="keras"`."""

    _kind = lion_core.Adam

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        beta_1: float = DEFAULT,
        beta_2: float = DEFAULT,
        epsilon: float = DEFAULT,
        amsgrad: bool = DEFAULT,
        weight_decay: float | None = DEFAULT,
        *,
        eps_in_root: bool = DEFAULT,
        eps_root: float = DEFAULT,
        bias_correction: str = DEFAULT,
        like: str | None = None,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: Any = DEFAULT,
        kahan: bool = DEFAULT,
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class AdamW(RuleOptimizer):
    """`lion_core.AdamW` for Keras. The formula is torch.optim's, unless `like="keras"`."""

    _kind = lion_core.AdamW

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        weight_decay: float | None = DEFAULT,
        *,
        beta_1: float = DEFAULT,
        beta_2: float = DEFAULT,
        epsilon: float = DEFAULT,
        amsgrad: bool = DEFAULT,
        eps_in_root: bool = DEFAULT,
        eps_root: float = DEFAULT,
        bias_correction: str = DEFAULT,
        like: str | None = None,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: Any = DEFAULT,
        kahan: bool = DEFAULT,
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


@_serializable
class RMSprop(RuleOptimizer):
    """`lion_core.RMSprop` for Keras. The formula is torch.optim's, unless `like="keras"`."""

    _kind = lion_core.RMSprop

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT,
        rho: float = DEFAULT,
        momentum: float = DEFAULT,
        epsilon: float = DEFAULT,
        centered: bool = DEFAULT,
        weight_decay: float | None = DEFAULT,
        *,
        eps_in_root: bool = DEFAULT,
        initial_accumulator_value: float = DEFAULT,
        lr_in_buffer: bool = DEFAULT,
        like: str | None = None,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: Any = DEFAULT,
        kahan: bool = DEFAULT,
        **keras_options: Unpack[KerasOptions],
    ) -> None:
        super().__init__(locals())


def from_rule(rule: Rule, **keras_options: Unpack[KerasOptions]) -> RuleOptimizer:
    """The Keras optimizer that follows a rule of lion_core."""
    check_rule(rule)
    classes = (Lion, Lamb, SGD, Yogi, Adagrad, Adam, AdamW, RMSprop)
    optimizer = next(own for own in classes if isinstance(rule, own._kind))
    arguments = to_arguments(vars(rule), optimizer._kind)
    for name in keras_options:
        if arguments.get(name) is not None:
            raise ValueError(f"the rule already sets {name}: change it there")
    return optimizer(**{**arguments, **keras_options})
