"""All that we use of torch's private side. Each hook is looked up when needed, and may be gone."""

import ctypes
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


def int8_product() -> Any:
    """The product of int8 matrices as int32, where oneDNN computes it. Otherwise None."""
    is_fast = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    has_vnni = getattr(torch.cpu, "_is_vnni_supported", lambda: False)
    return getattr(torch, "_int_mm", None) if is_fast and has_vnni() else None


def is_flat_parameter(param: Tensor) -> bool:
    """Whether FSDP1 has made this of several tensors."""
    return getattr(param, "_is_flat_param", False) or type(param).__name__ == "FlatParameter"


def is_flattened(param: Tensor) -> bool:
    """Whether it is a flat parameter, or FSDP1 has cut it out of one."""
    return is_flat_parameter(param) or getattr(param, "_fsdp_flattened", False)


def is_recording_a_graph() -> bool:
    """Whether `make_fx` is following torch's operations. It would not see a kernel of ours."""
    try:
        return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    except AttributeError:
        return False


def step_without_hooks(stock: Any) -> Any:
    """A class's `step` as it was before its first instance had that wrapped."""
    step = stock.step
    while getattr(step, "hooked", False):
        step = step.__wrapped__
    return step


def gathers_otherwise(kind: type, stock: type) -> bool:
    """Whether a subclass has replaced the method with which torch's step collects its tensors."""
    return getattr(kind, "_init_group", None) is not getattr(stock, "_init_group", None)


def leave_unscaling_to_the_scaler(optimizer: Any) -> None:
    """With `fused=True`, torch tells a GradScaler that the step unscales the gradients."""
    vars(optimizer).pop("_step_supports_amp_scaling", None)


def openmp_parallel() -> Any:
    """`GOMP_parallel` of the library that runs torch's own threads, or None if that is another."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2, None
    return parallel if torch.backends.openmp.is_available() else None
