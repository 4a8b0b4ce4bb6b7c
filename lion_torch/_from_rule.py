"""The optimizer for any rule."""

from collections.abc import Iterator, Set
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from lion_core import Partition, Rule
from lion_core._frontend import check_rule, for_weights

from . import _optimizers
from ._layers import weights_of
from ._optim.base import RuleOptimizer
from ._optim.evaluation import Evaluating
from ._optim.groups import check_names
from ._optim.partition import Partitioned


def from_rule(
    rule: Rule,
    params: ParamsT | torch.nn.Module,
    *,
    foreach: bool | None = None,
    fused: bool | None = None,
    capturable: bool = False,
) -> torch.optim.Optimizer:
    """The optimizer that follows a rule.

    A `Partition` splits each group into one for each part, with that part's own `lr`,
    `weight_decay`, and `betas` or `momentum`. The group's `rule_part` is the part's index.

    Every way to run a step gives the same values on a CPU. There the fused kernel needs llvmlite
    and no C compiler, and runs on `torch.get_num_threads()` threads. It is cached in the user's
    cache folder or in `LION_SUITE_CACHE_DIR`, up to about 32 MiB. The cache may be shared,
    read-only or deleted. It holds machine code, so do not let strangers write to it.

    On a GPU, each Triton kernel must first give the reference's values on scratch tensors. If it
    does not, or Triton cannot compile it, plain operations take over with one warning.
    `warnings.filterwarnings("error", "the Triton kernel")` makes that an error.

    Args:
        rule: Such as `lion_core.Lion(lr=1e-4)` or `snap.recipe`, or one of `lion_core.extend`.
        params: Tensors, pairs of a name and a tensor, or groups, as for any torch optimizer. Or
            the model, from whose layers `Partition.muon()` then learns what each tensor is.
        foreach: Use plain operations: on small tensors joined if true, else on one at a time.
        fused: Require the fused kernel if true, and avoid it if false. With neither argument it
            runs wherever it can: on a CPU, and with Triton on CUDA and ROCm.
        capturable: Keep the step counts on the device, for CUDA graphs.
    """
    kind: Any = type(check_rule(rule))
    ours = kind._name in _optimizers.__all__
    check_names(rule)
    optimizer = getattr(_optimizers, kind._name) if ours else _class_for(kind, rule._evaluates)
    how = {"foreach": foreach, "fused": fused, "capturable": capturable}
    if isinstance(params, torch.nn.Module):
        rule = for_weights(rule, weights_of(params)) if rule._parts else rule
        params = params.named_parameters()
    if rule._selectors and not isinstance(params, torch.Tensor | Set):
        listed: list[Any] = [_listed(x) if isinstance(x, dict) else x for x in params]
        params, shapes = listed, _trained_shapes(listed)
        rule = rule._for_model(shapes) if shapes else rule
    return optimizer(params, **rule._arguments(), **how)


def _listed(group: dict[str, Any]) -> dict[str, Any]:
    """An iterator can be read only once."""
    if isinstance(group.get("params"), Iterator):
        group["params"] = list(group["params"])
    return group


def _trained_shapes(params: list[Any]) -> dict[str, tuple[int, ...]]:
    """Of those that come with a name."""
    lists = (x.get("params") if isinstance(x, dict) else [x] for x in params)
    pairs = (x for own in lists if isinstance(own, list | tuple) for x in own)
    named = (x for x in pairs if isinstance(x, tuple) and isinstance(x[-1], torch.Tensor))
    return {name: tuple(param.shape) for name, param in named if param.requires_grad}


vars(_optimizers)["from_rule"] = from_rule  # Where the pickles of version 0.1 look for it.


class _OwnRuleOptimizer(RuleOptimizer):
    """For a Partition or a user's rule, whose settings are its keyword arguments."""

    def __init__(self, params: ParamsT, **arguments: Any) -> None:
        known = {*self._kind._settings(), "like", "foreach", "fused", "capturable"}
        known |= {x for x in ("betas", "momentum") if arguments.get(x, 0) is None}  # In `defaults`.
        if unknown := arguments.keys() - known:
            raise TypeError(f"{self._kind._name} takes no argument {min(unknown)!r}")
        super().__init__(params, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        """No module holds this class, so a pickle names the rule's."""
        return _blank, (self._kind, isinstance(self, Evaluating)), self.__getstate__()


@cache
def _class_for(kind: Any, evaluates: bool) -> Any:
    bases = (_OwnRuleOptimizer, *[Evaluating] * evaluates, *[Partitioned] * (kind is Partition))
    return type(kind.__name__, bases, {"_kind": kind, "__module__": __package__})


def _blank(kind: Any, evaluates: bool = False) -> RuleOptimizer:
    """Pickles name this function."""
    return object.__new__(_class_for(kind, evaluates or kind._has_evaluate()))
