"""The model that gives an optimizer's parameters their names in snapshots and traces."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lion_core._util.dtypes import check_parameter, name_of, to_numpy
from lion_core._util.lazy import Stored
from lion_engines.torch import int8_slot
from lion_engines.torch.arrays import to_array, to_tensor
from lion_engines.torch.private import is_flattened
from lion_engines.torch.runners.addresses import check_storage
from lion_engines.torch.sharding import placed_like
from lion_porting.mapping.known import Known, in_turn
from lion_porting.snapshot import own_copy
from lion_torch._optim.groups import is_inert, paths_of

Model = nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

_CHUNK = 2**20
#: By the name of a module's class, or of a base. Conv1D is that of transformers.
_LAYOUTS = {
    "Conv1D": "inputs_first",
    "_ConvTransposeNd": "adjoint",
    **dict.fromkeys(("Linear", "_ConvNd"), "outputs_first"),
    **dict.fromkeys(("Embedding", "EmbeddingBag"), "table"),
}


class State(NamedTuple):
    """A model's parameters and buffers.

    Attributes:
        transient: The buffers that `state_dict` leaves out.
        left_out: What is in `state_dict`, but no plain tensor.
    """

    names: dict[Tensor, str]
    tensors: dict[str, Tensor]
    transient: list[str]
    left_out: list[str]
    known: Known


def parameter_names(model: Any) -> dict[Tensor, str]:
    """The name of each tensor. One that has several goes by the first."""
    names: dict[Tensor, str] = {}
    for name, param in _named(model).items():
        names.setdefault(param, name)
    return names


def state_of(model: Any) -> State:
    names = parameter_names(model)
    found, transient, left_out = {name: x for x, name in names.items()}, [], []
    layouts: dict[str, str] = {}
    turns: dict[str, bool] = {}
    if isinstance(model, nn.Module):
        found |= model.named_buffers()
    for path, module in model.named_modules() if isinstance(model, nn.Module) else ():
        prefix = f"{path}." if path else ""
        transient += [prefix + name for name in module._non_persistent_buffers_set]
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            left_out.append(f"{prefix}_extra_state")
        if hasattr(module, "_packed_params") and not isinstance(module._packed_params, nn.Module):
            left_out.append(f"{prefix}_packed_params")
        kinds = (_LAYOUTS[x.__name__] for x in type(module).__mro__ if x.__name__ in _LAYOUTS)
        if f"{prefix}weight" in found and (kind := next(kinds, None)):
            layouts[f"{prefix}weight"] = kind
        turns |= _turns(module, prefix)
    tensors = {name: x for name, x in found.items() if _is_plain(x)}
    left_out += [name for name in found if name not in tensors and name not in transient]
    transient = sorted(name for name in transient if name in tensors)
    return State(names, tensors, transient, left_out, Known("torch", layouts, turns))


def _turns(module: nn.Module, prefix: str) -> dict[str, bool]:
    children = {}
    for name, child in module.named_children():
        children[name] = prefix + name
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            children |= {f"{name}.{x}": f"{prefix}{name}.{x}" for x, _ in child.named_children()}
    forward = type(module).forward
    if forward is nn.Sequential.forward:
        return {
            name: x for name, x in in_turn(children).items() if not name.split(".")[-1].isdecimal()
        }
    return in_turn(children, forward)


def _is_plain(tensor: Tensor) -> bool:
    """Whether it has values, and those are all that it holds."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return False
    is_wrapper = hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "full_tensor")
    return tensor.layout == torch.strided and not is_wrapper


def stored(tensor: Tensor) -> Stored:
    """Of an 8-bit slot the codes, and of float8 the values in float32."""
    shape, dtype = tuple(tensor.shape), name_of(int8_slot.unwrapped(tensor).dtype)
    if dtype.startswith("float8"):
        return Stored(shape, to_numpy("float32"), lambda: to_array(tensor.float()))
    return Stored(shape, to_numpy(dtype), partial(to_array, tensor))


def assign(tensor: Tensor, array: Any) -> None:
    """A few rows at a time, unless it is sharded."""
    dtype = stored(tensor).dtype.name
    if any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)):
        tensor.data = tensor.contiguous()  # It was expanded, so that elements share memory.
    with torch.no_grad():
        if hasattr(tensor, "full_tensor"):
            tensor.copy_(placed_like(to_tensor(own_copy(array, dtype)), tensor))
        elif array.size <= _CHUNK:
            tensor.copy_(to_tensor(own_copy(array, dtype)))
        else:
            rows = max(1, _CHUNK * len(array) // array.size)
            for top in range(0, len(array), rows):
                tensor[top : top + rows].copy_(to_tensor(own_copy(array[top : top + rows], dtype)))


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
