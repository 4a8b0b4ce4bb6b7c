"""All that the engine uses of TensorFlow's private API. No value depends on it. Without

- `ConcreteFunction._call_flat`, the slower public call runs;
- `get_enclosing_xla_context`, a step takes the path of a plain graph, which XLA also compiles, and
  `record` goes by the model's `jit_compile`;
- `xla_call_module`, XLA's own operations take the step. So they do in a graph without
  `capture_call_time_value`, `by_ref_external` or `in_save_context`.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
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


def call_module() -> Any:
    """The operation that runs StableHLO."""
    return hook(_module("tensorflow.compiler.tf2xla.ops.gen_xla_ops"), "xla_call_module")


def can_capture() -> bool:
    """Whether a `tf.function` is being traced to run in this process, and `captured` works."""
    graph = _function()
    return bool(
        tf.compat.v1.executing_eagerly_outside_functions()
        and hook(graph, "capture_call_time_value")
        and hook(hook(graph, "function_captures"), "by_ref_external") is not None
        and not _is_saving()
    )


def captured(here: Any, elsewhere: Any) -> Any:
    """A vector that a function gets at each call: one in this process, and one if it is saved."""
    if tf.executing_eagerly():
        return elsewhere if _is_saving() else here
    if not can_capture():
        return elsewhere
    graph, fetch = _function(), partial(captured, here, elsewhere)
    spec = vars(fetch)["output_spec"] = tf.TensorSpec([None], here.dtype)
    placeholder = graph.capture_call_time_value(fetch, spec, __name__)
    # TensorFlow's wrapper of it is slow, and fails where the function is called in a loop.
    graph.function_captures.by_ref_external[__name__] = fetch
    return placeholder


def _function() -> Any:
    graph = tf.compat.v1.get_default_graph()
    while hook(graph, "is_control_flow_graph"):
        graph = graph.outer_graph
    return graph


def _is_saving() -> bool:
    is_saving = hook(_module("tensorflow.python.saved_model.save_context"), "in_save_context")
    return is_saving is None or is_saving()


@cache
def _module(name: str) -> Any:
    with suppress(ImportError):
        return import_module(name)
    return None
