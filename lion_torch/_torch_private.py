"""All that we use of torch's private side. Each hook is looked up when needed, and may be gone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def guard_for(tensors: Sequence[Tensor]) -> Any:
    """torch.compile's check of type, dtype, device, shape and strides, or None if it is gone."""
    try:
        guards = torch._C._dynamo.guards.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        return None


def version(tensor: Tensor) -> Any:
    """Changes with each write in place. Without torch's counter, it changes with each look."""
    return getattr(tensor, "_version", object())


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether these are autograd's zeros, which take no space."""
    if hasattr(tensor, "_is_zerotensor"):
        return tensor._is_zerotensor()
    is_null = tensor.layout == torch.strided and not tensor.data_ptr()
    return is_null and tensor.untyped_storage().nbytes() > 0


def is_flat_parameter(param: Tensor) -> bool:
    """Whether FSDP1 has made this of several tensors."""
    return getattr(param, "_is_flat_param", False) or type(param).__name__ == "FlatParameter"


def is_flattened(param: Tensor) -> bool:
    """Whether it is a flat parameter, or FSDP1 has cut it out of one."""
    return is_flat_parameter(param) or getattr(param, "_fsdp_flattened", False)
