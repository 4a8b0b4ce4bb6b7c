"""The optimizers' signatures. An argument that is left out takes the dialect's or our default."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import lion_core
from lion_core import Clip, NoDecay, Schedule
from lion_core._rule import check_rule
from lion_core._util.checks import DEFAULT

from ._optim.base import RuleOptimizer

SlotDtype = torch.dtype | str | Mapping[str, torch.dtype | str] | None


class Lion(RuleOptimizer):
    """`lion_core.Lion`, which describes the arguments, as a torch optimizer.

    Scripts written for other libraries' Lion may also pass:

    Args:
        corrected_weight_decay: timm's name for `decay_scale="squared"`.
        decoupled_weight_decay: lion-pytorch's name for `decay_scale="relative"`.
        cautious_factor: lion-pytorch's `caution=True` with this `caution_factor`.
        cautious_wd: lion-pytorch's name for `cautious_decay`.
        use_triton: lion-pytorch's name for `fused=True`.
    """

    _kind = lion_core.Lion

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = DEFAULT,
        betas: tuple[float, float] = DEFAULT,
        weight_decay: float = DEFAULT,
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
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        corrected_weight_decay: bool = DEFAULT,
        decoupled_weight_decay: bool = DEFAULT,
        cautious_factor: float = DEFAULT,
        cautious_wd: bool = DEFAULT,
        use_triton: bool = DEFAULT,
    ) -> None:
        super().__init__(params, locals())


class Lamb(RuleOptimizer):
    """`lion_core.Lamb`, which describes the arguments, as a torch optimizer."""

    _kind = lion_core.Lamb

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = DEFAULT,
        betas: tuple[float, float] = DEFAULT,
        eps: float = DEFAULT,
        weight_decay: float = DEFAULT,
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
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, locals())


class SGD(RuleOptimizer):
    """`lion_core.SGD`, which describes the arguments, as a torch optimizer."""

    _kind = lion_core.SGD

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = DEFAULT,
        momentum: float = DEFAULT,
        dampening: float = DEFAULT,
        weight_decay: float = DEFAULT,
        *,
        nesterov: bool = DEFAULT,
        lr_in_buffer: bool = DEFAULT,
        like: str | None = None,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, locals())


class Yogi(RuleOptimizer):
    """`lion_core.Yogi`, which describes the arguments, as a torch optimizer."""

    _kind = lion_core.Yogi

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = DEFAULT,
        betas: tuple[float, float] = DEFAULT,
        eps: float = DEFAULT,
        weight_decay: float = DEFAULT,
        *,
        eps_in_root: bool = DEFAULT,
        eps_root: float = DEFAULT,
        bias_correction: str = DEFAULT,
        initial_accumulator_value: float = DEFAULT,
        like: str | None = None,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, locals())


class Adagrad(RuleOptimizer):
    """`lion_core.Adagrad`, which describes the arguments, as a torch optimizer."""

    _kind = lion_core.Adagrad

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = DEFAULT,
        lr_decay: float = DEFAULT,
        weight_decay: float = DEFAULT,
        *,
        initial_accumulator_value: float = DEFAULT,
        eps: float = DEFAULT,
        eps_in_root: bool = DEFAULT,
        like: str | None = None,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, locals())


class Adam(RuleOptimizer):
    """`lion_core.Adam`, which describes the arguments, as a torch optimizer.

    `decoupled_weight_decay=True` is torch.optim's name for `decay="decoupled"`.
    """

    _kind = lion_core.Adam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = DEFAULT,
        betas: tuple[float, float] = DEFAULT,
        eps: float = DEFAULT,
        weight_decay: float = DEFAULT,
        *,
        eps_in_root: bool = DEFAULT,
        eps_root: float = DEFAULT,
        bias_correction: str = DEFAULT,
        amsgrad: bool = DEFAULT,
        like: str | None = None,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        decoupled_weight_decay: bool = DEFAULT,
    ) -> None:
        super().__init__(params, locals())


class AdamW(RuleOptimizer):
    """`lion_core.AdamW`, which describes the arguments, as a torch optimizer."""

    _kind = lion_core.AdamW

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = DEFAULT,
        betas: tuple[float, float] = DEFAULT,
        eps: float = DEFAULT,
        weight_decay: float = DEFAULT,
        *,
        eps_in_root: bool = DEFAULT,
        eps_root: float = DEFAULT,
        bias_correction: str = DEFAULT,
        amsgrad: bool = DEFAULT,
        like: str | None = None,
        maximize: bool = DEFAULT,
        decay: str = DEFAULT,
        schedule: Schedule | None = DEFAULT,
        clip: Clip | None = DEFAULT,
        clip_eps: float = DEFAULT,
        no_decay: NoDecay | Sequence[str] | None = DEFAULT,
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, locals())


class RMSprop(RuleOptimizer):
    """`lion_core.RMSprop`, which describes the arguments, as a torch optimizer."""

    _kind = lion_core.RMSprop

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = DEFAULT,
        alpha: float = DEFAULT,
        eps: float = DEFAULT,
        weight_decay: float = DEFAULT,
        *,
        momentum: float = DEFAULT,
        centered: bool = DEFAULT,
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
        slot_dtype: SlotDtype = DEFAULT,
        kahan: bool = DEFAULT,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, locals())


def from_rule(
    rule: lion_core.Rule,
    params: ParamsT,
    *,
    foreach: bool | None = None,
    fused: bool | None = None,
    capturable: bool = False,
) -> torch.optim.Optimizer:
    """The optimizer that follows a rule.

    Args:
        rule: Such as `lion_core.Lion(lr=1e-4)`.
        params: Tensors, pairs of a name and a tensor, or groups, as for any torch optimizer.
        foreach: Use plain operations: on small tensors joined if true, else on one at a time.
        fused: Require the fused kernel if true, and avoid it if false. With neither argument it
            runs on CPU tensors. On CUDA, true chooses the Triton kernel.
        capturable: With `fused=True`, keep the step counts on the device, for CUDA graphs.
    """
    classes: list[Any] = RuleOptimizer.__subclasses__()
    optimizer = next(each for each in classes if each._kind._id == check_rule(rule)._id)
    how = {"foreach": foreach, "fused": fused, "capturable": capturable}
    return optimizer(params, **rule._arguments(), **how)
