"""Sketches of flax's forward passes, in linen and nnx, where they are differentiated."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial, wraps
from typing import Any
from weakref import WeakSet

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import get_opaque_trace_state

from lion_porting.trace import Recording
from lion_porting.trace.sketches import TF32, Tape, epsilon_of, of_array, places

#: The relative spacing of float32 products, by default.
_PRODUCTS = {"gpu": TF32, "tpu": 2.0**-7}

#: A compiled pass outlives a recording, so it hands its sketches to those that are open then.
_recordings: WeakSet[Recording] = WeakSet()
_hooks = ExitStack()
_thread = threading.local()


def sketch(x: Any) -> tuple[float, Any, Any] | None:
    if not isinstance(x, jax.Array):
        return of_array(x)
    if not 0 < x.size < 2**31 or not jnp.isdtype(x.dtype, ("real floating", "integral", "bool")):
        return None
    values = jax.lax.stop_gradient(x).reshape(-1)[np.stack(places(x.shape)).astype(np.int32)]
    epsilon = epsilon_of(x.dtype.name, _PRODUCTS.get(jax.default_backend(), 0.0))
    return epsilon, x.size, values.astype(jnp.promote_types(x.dtype, jnp.float32))


def watch(recording: Recording) -> None:
    thread = threading.get_ident()

    def send(tape: Tape) -> None:
        flat, joined = tape.split()
        io_callback(lambda *x: recording._saw(joined(*x)), None, *flat, ordered=True)

    def release() -> None:
        _recordings.discard(recording)
        if not _recordings and threading.get_ident() == thread:  # linen's are a thread's own.
            _hooks.close()

    recording._sketcher, recording._send = sketch, send
    _recordings.add(recording)
    recording._on_close(release)
    _hooks.close()
    if linen := sys.modules.get("flax.linen"):
        _hooks.enter_context(linen.intercept_methods(_linen_call))
    if nnx := sys.modules.get("flax.nnx"):
        for kind in {kind for kind in _subclasses(nnx.Module) if "__call__" in vars(kind)}:
            _hooks.callback(setattr, kind, "__call__", vars(kind)["__call__"])
            kind.__call__ = _nnx_call(nnx, kind.__call__)  # type: ignore[method-assign]


def _subclasses(kind: type) -> Iterator[type]:
    below: list[type] = kind.__subclasses__()
    for own in below:
        yield from (own, *_subclasses(own))


def _linen_call(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    module = context.module
    if context.method_name != "__call__" or module.scope is None or module.is_initializing():
        return method(*args, **kwargs)

    def buffers() -> list[Any]:
        own = module.variables.get("batch_stats", {}).values()
        return [x for x in own if isinstance(x, jax.Array)]

    return _call(module, "/".join(module.path), buffers, method, args, kwargs)


def _nnx_call(nnx: Any, method: Any) -> Any:
    @wraps(method)
    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(_thread, "tape", None):
            found = nnx.iter_modules(module)
            _thread.names = {id(x): "/".join(map(str, path)) for path, x in found}
        if (name := getattr(_thread, "names", {}).get(id(module))) is None:
            return method(module, *args, **kwargs)

        def buffers() -> list[Any]:
            return [x[...] for x in vars(module).values() if isinstance(x, nnx.BatchStat)]

        return _call(module, name, buffers, partial(method, module), args, kwargs)

    return call


def _call(
    module: Any, name: str, buffers: Callable[[], list[Any]], method: Any, args: Any, kwargs: Any
) -> Any:
    """What is traced inside a `scan` or a `remat` cannot leave it, and is passed over."""
    outer, scope = getattr(_thread, "tape", None), get_opaque_trace_state()
    if not _recordings or (outer and scope != _thread.scope):
        return method(*args, **kwargs)
    tape, kind = outer or Tape(_if_possible), type(module).__name__
    inputs = jax.tree.leaves((args, kwargs))
    tape.add("", "data", "", [x for x in inputs if not outer and hasattr(x, "shape")])
    tape.add(name, "input", kind, inputs)
    tape.add(name, "old buffer", kind, buffers())
    _thread.tape, _thread.scope = tape, scope
    try:
        output = method(*args, **kwargs)
    finally:
        _thread.tape = outer
    drops = any(getattr(module, x, 0) for x in ("rate", "dropout_rate"))
    is_off = kwargs.get("deterministic") or getattr(module, "deterministic", None)
    tape.add(name, "output", kind, jax.tree.leaves(output), drops and not is_off)
    tape.add(name, "buffer", kind, buffers())
    return output if outer else _sent(tape, output)


def _if_possible(x: Any) -> tuple[float, Any, Any] | None:
    with suppress(Exception):  # A random key, or explicit shardings, must not stop the user's run.
        return sketch(x)
    return None


def _sent(tape: Tape, output: Any) -> Any:
    """The same output. Its derivative waits until the host has the tape, and so does the step."""
    flat, joined = tape.split()
    leaves, structure = jax.tree.flatten(output)
    traced = [at for at, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)]
    floats = {at: leaves[at] for at in traced if jnp.issubdtype(leaves[at].dtype, jnp.floating)}
    if not floats:
        return output

    def deliver(*values: Any) -> np.bool_:
        for recording in list(_recordings):
            recording._saw(joined(*values))
        return np.True_

    @jax.custom_jvp
    def same(floats: Any, flat: Any) -> Any:
        return floats

    @same.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        result, sent = jax.ShapeDtypeStruct((), bool), jax.lax.stop_gradient(primals[1])
        done = jax.pure_callback(deliver, result, *sent, vmap_method="sequential")
        return jax.tree.map(lambda x: jnp.where(done, x, 0), (primals[0], tangents[0]))

    floats = same(floats, flat)
    return jax.tree.unflatten(structure, [floats.get(at, x) for at, x in enumerate(leaves)])
