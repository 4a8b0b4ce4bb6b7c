"""All that we use of torch's private side. Each hook is looked up when needed, and may be gone.

Tests in tests/torch fail if one changes. No value depends on them. Without

- `TensorGuards`, every step is checked and planned in Python, so none can be captured in a CUDA
  graph. The same holds under `capturable=True` without `Tensor._version`, which shows an edit to a
  count without waiting for the device, and for a DTensor without `_spec` and `_local_tensor`;
- `Tensor._is_zerotensor`, the null address shows autograd's zeros;
- `GOMP_parallel`, our own threads share the cores with torch's, which spin for milliseconds after
  each operation;
- `_is_flat_param` and `_fsdp_flattened`, FSDP1 is known by its parameter's class, which misses
  `use_orig_params=True`;
- `_in_backward_optimizers`, a tensor that steps alone takes its own norm for the global one;
- the tables of hooks and `_is_profiler_enabled`, each step opens a range for a profiler;
- `_module_state_mapping`, FSDP2's root must `reshard()` around `eval()` and `train()`;
- `step.hooked`, hooks run twice around a step that is handed to torch;
- `_init_group` and `_get_dispatch_mode`, a subclass's own `_init_group` or `make_fx` is missed.

int8 slots need the protocol of wrapper subclasses, and ZeroRedundancyOptimizer that class's
`_partition_parameters` with its cache, and `_sync_params`. `step_in_backward` needs a tensor's
hooks, `queue_callback`, `_current_graph_task_id` and `_storage_Use_Count`. Without those they fail.
"""

import ctypes
import sys
from collections.abc import Sequence
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_OPTIMIZER = import_module("torch.optim.optimizer")
_COMPOSABLE = "torch.distributed._composable_state"
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
#: The public one takes a tenth of a small model's step.
set_grad_enabled: Any = getattr(torch._C, "_set_grad_enabled", torch.set_grad_enabled)
#: False if no dispatch mode is active, such as `FakeTensorMode`.
has_modes: Any = getattr(torch._C, "_len_torch_dispatch_stack", lambda: True)
#: Where torch's functions that clip gradients are looked up. `clip_grad_norm_` calls the first.
CLIPS = [
    (import_module("torch.nn.utils.clip_grad"), "_clip_grads_with_norm_"),
    (torch.nn.utils, "clip_grads_with_norm_"),
    (torch.nn.utils, "clip_grad_value_"),
]


def guard_for(tensors: Sequence[Tensor]) -> Any:
    """torch.compile's check of type, dtype, device, shape and strides, or None if it is gone."""
    try:
        guards = torch._C._dynamo.guards.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        return None


def specs_and_shards(tensors: Sequence[Tensor]) -> tuple[list[Any], list[Tensor]] | None:
    """How each DTensor is spread, and this rank's part of it. None if one is no DTensor."""
    try:
        specs = list(map(attrgetter("_spec"), tensors))
        return specs, list(map(attrgetter("_local_tensor"), tensors))
    except AttributeError:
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


def steps_in_backward(param: Tensor) -> bool:
    """Whether `_apply_optimizer_in_backward` has given it an optimizer of its own."""
    return hasattr(param, "_in_backward_optimizers")


def after_backward(callback: Any) -> None:
    """From a hook: call this when the backward pass that is under way has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def without_subclasses() -> Any:
    """A context in which no tensor's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def is_last_hook(param: Tensor, key: int) -> bool:
    """Whether no post-accumulate hook follows the one with this id."""
    hooks: Any = param._post_accumulate_grad_hooks
    return next(reversed(hooks or ()), None) == key


def holders_of_memory(tensor: Tensor) -> int:
    """It rises with each view, `detach()` or `data` of the tensor that is alive."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def is_recording_a_graph() -> bool:
    """Whether `make_fx` is following torch's operations. It would not see a kernel of ours."""
    try:
        proxy = has_modes() and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
        return bool(proxy)
    except AttributeError:
        return False


def is_observed(optimizer: Any) -> bool:
    """Whether a hook, a profiler or a tracer may follow this optimizer's steps."""
    try:
        return bool(
            torch.compiler.is_compiling()
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _OPTIMIZER._global_optimizer_pre_hooks
            or _OPTIMIZER._global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
            or has_modes()
        )
    except AttributeError:
        return True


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
    """With `fused=True`, torch tells a GradScaler that the step unscales the gradients.

    Ours never does: that would break Lightning's clipping and accelerate's detection of overflow.
    """
    vars(optimizer).pop("_step_supports_amp_scaling", None)


def wrapper_tensor(kind: type[Tensor], like: Tensor, device: torch.device) -> Any:
    """An instance without memory, with the dtype, shape, strides and offset of `like`."""
    return Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def mapped(kind: type, function: Any, nest: Any) -> Any:
    """An operation's arguments or results, with the function applied to those of one type."""
    return tree_map_only(kind, function, nest)


def arguments_written(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """The tensors that an operation changes."""
    about = op._schema.arguments
    given = dict(zip((x.name for x in about), args, strict=False)) | kwargs
    return tree_leaves([given.get(x.name) for x in about if x.alias_info and x.alias_info.is_write])


def set_data(tensor: Tensor, data: Tensor) -> None:
    """`tensor.data = data`, for a subclass that overrides it."""
    vars(torch._C.TensorBase)["data"].__set__(tensor, data)


def is_share_of(zero: Any, group: Any) -> bool:
    """Whether a ZeroRedundancyOptimizer has made this group for a rank's optimizer."""
    if "process_group" not in vars(zero):  # It failed before it made any.
        return False
    return any(x is group for share in zero._partition_parameters_cache for x in share)


def shares_of_this_rank(zero: Any) -> list[dict[str, Any]]:
    """A ZeroRedundancyOptimizer's groups as they are now, each with this rank's tensors."""
    zero._clear_cache()
    return zero._partition_parameters()[zero.rank]


def sync_parameters(zero: Any) -> None:
    """Each rank of a ZeroRedundancyOptimizer sends its tensors to the others."""
    zero._sync_params()


def reshard_modules() -> None:
    """After a forward pass alone, FSDP2's root keeps the weights that it has gathered."""
    for module in list(getattr(sys.modules.get(_COMPOSABLE), "_module_state_mapping", ())):
        getattr(module, "reshard", lambda: None)()


def openmp_parallel() -> Any:
    """`GOMP_parallel` of the library that runs torch's own threads, or None if that is another."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2, None
    return parallel if torch.backends.openmp.is_available() else None
