"""The model that gives an optimizer's parameters their names in snapshots and traces."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from lion_core._ir.dtypes import check_parameter, name_of

from .._engine.sharding import is_flattened
from .._runners.addresses import check_storage

Model = nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


def parameter_names(model: Any) -> dict[Tensor, str]:
    """The name of each tensor. One that has several goes by the first."""
    return {param: name for name, param in reversed(_named(model).items())}


def check_whole(name: str, param: Tensor) -> None:
    """Refuse a parameter whose values cannot be read as one whole tensor."""
    check_parameter(name, name_of(param.dtype))
    if param.is_meta:
        raise ValueError(f"{name!r} is on the meta device, so it has no values")
    if is_flattened(param):
        raise ValueError(
            f"FullyShardedDataParallel has flattened {name!r}, but a snapshot holds whole tensors: "
            "use torch.distributed.fsdp.fully_shard (FSDP2)"
        )
    check_storage(repr(name), param)


def _named(model: Any) -> dict[str, Tensor]:
    try:
        named = dict(model.named_parameters() if isinstance(model, nn.Module) else model)
        if all(isinstance(k, str) and isinstance(v, Tensor) for k, v in named.items()):
            return named
    except (TypeError, ValueError):
        pass
    raise TypeError(
        "model must be a module or tensors by name, as from named_parameters(), "
        f"got {type(model).__name__}"
    )
