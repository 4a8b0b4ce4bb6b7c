"""Between parameters, wherever they lie, and whole NumPy arrays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lion_core._util.dtypes import name_of, to_numpy

from .int8_slot import unwrapped
from .runners.addresses import check_storage
from .sharding import full_tensor


def to_array(tensor: Any) -> np.ndarray:
    """The whole tensor, maybe in its own memory. For a DTensor, every rank must call this.

    Of an 8-bit slot it gives the codes.
    """
    check_storage("a tensor", tensor := unwrapped(tensor))
    whole = full_tensor(tensor.detach())
    whole = whole if whole.layout == torch.strided else whole.to_dense()
    if whole.dtype == torch.bfloat16:
        return whole.view(torch.int16).numpy(force=True).view(to_numpy("bfloat16"))
    return whole.numpy(force=True)


def copy_of(tensor: Tensor) -> np.ndarray:
    """As `to_array`, but later steps leave it as it is."""
    return np.array(to_array(tensor))


def to_tensor(array: np.ndarray) -> Tensor:
    """The same memory."""
    if name_of(array.dtype) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
