"""The model that gives an optimizer's parameters their names in snapshots and traces."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from lion_core._ir.dtypes import check_parameter, name_of
from lion_torch._optim.groups import is_inert, paths_of
from lion_torch._runners.addresses import check_storage
from lion_torch._torch_private import is_flattened

Model = nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


def parameter_names(model: Any) -> dict[Tensor, str]:
    """The name of each tensor. One that has several goes by the first."""
    names: dict[Tensor, str] = {}
    for name, param in _named(model).items():
        names.setdefault(param, name)
    return names


def buffers(model: Any) -> dict[str, Tensor]:
    """A module's, without those that have no values."""
    named = model.named_buffers() if isinstance(model, nn.Module) else ()
    return {name: x for name, x in named if not x.is_meta and not nn.parameter.is_lazy(x)}


def named_in_groups(
    optimizer: Any, names: Mapping[Tensor, str] | None
) -> dict[str, tuple[Tensor, int]]:
    """The parameters that can be trained and their groups' numbers, by `names` or else its own."""
    found: dict[str, tuple[Tensor, int]] = {}
    for number, group in enumerate(optimizer.param_groups):
        for param, path in zip(group["params"], paths_of(group, number), strict=True):
            if is_inert(param):
                continue
            if names is not None and param not in names:
                raise ValueError(f"the optimizer's {path!r} is not a parameter of the model")
            name = path if names is None else names[param]
            if found.setdefault(name, (param, number))[0] is not param:
                raise ValueError(f"two of the optimizer's parameters are called {name!r}")
            _check_whole(name, param)
    return found


def _check_whole(name: str, param: Tensor) -> None:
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
