"""Which rule each of a model's tensors gets."""

from collections.abc import Sequence
from functools import cache
from typing import TypeVar

from .definition import Definition

_Rule = TypeVar("_Rule", bound=Definition)


def resolve(
    rule: _Rule,
    paths: Sequence[str | None],
    shapes: Sequence[Sequence[int]],
    undecayed: Sequence[bool] | None = None,
    *,
    whole_model: bool = True,
) -> list[_Rule]:
    """Each tensor's rule, after a partition and `no_decay`. Tensors treated alike share one object.

    Args:
        paths: None for a tensor that has no name.
        undecayed: Where a framework's own mask or exclusion turns weight decay off.
        whole_model: Whether these are all the tensors, so that each pattern must match one. One
            of torch's groups is not.
    """
    ranks = [len(shape) for shape in shapes]
    if whole_model:
        pairs = zip(paths, shapes, strict=True)
        rule = rule._for_model({path or "": tuple(shape) for path, shape in pairs})
        rule._check_patterns(paths, ranks)
    rules = list(map(rule._for_tensor, paths, ranks))
    if undecayed is None:
        return rules
    without = cache(lambda own: own.replace(weight_decay=0.0))
    return [without(own) if out else own for own, out in zip(rules, undecayed, strict=True)]
