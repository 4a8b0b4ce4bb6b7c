"""All that the engine uses of TensorFlow's private API. No value depends on it. Without

- `ConcreteFunction._call_flat`, the slower public call runs;
- `get_enclosing_xla_context`, a step takes the path of a plain graph, which XLA also compiles, and
  `record` goes by the model's `jit_compile`.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf


def hook(owner: Any, name: str) -> Any:
    return getattr(owner, name, None)


def in_xla(if_unknown: bool = False) -> bool:
    """Whether the caller is being traced for XLA."""
    context = hook(hook(tf, "__internal__"), "get_enclosing_xla_context")
    return if_unknown if context is None else context() is not None


def call_flat(concrete: Any, tensors: Sequence[Any]) -> Any:
    """A public call matches each argument to the signature, which costs more than a small step."""
    call = hook(concrete, "_call_flat")
    return concrete(*tensors) if call is None else call(tensors, [])
