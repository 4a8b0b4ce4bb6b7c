"""A `TaskList` as a handler of XLA's foreign function interface. It runs without Python.

A call's arguments are its `frame_of`, the `table` and the inputs. Its results are what the list
creates, what it overwrites, and the whole frame. What is among both must be aliased. The handler
fills in the frame, and shares the tasks with XLA's threads. The last to finish fulfils the future.
"""

import ctypes
import hashlib
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from ..._ir.graph import Function
from . import elements
from .building import INDEX, call, counting, element, least, variable, word
from .compiler import define, load
from .tasks import ADDRESSES, CODE, COUNT, KERNELS, TASKS, WORKER, TaskList
from .threads import LEAST_PER_THREAD
from .vector_ops import VectorOps

PLACES = 1024
_INT = ir.IntType(32)

# XLA's c_api.h, whose structs only grow within a major version. Fields are counted in 64-bit words.
_MAJOR, _OLDEST_MINOR, _MINOR = 0, 1, 3
_EXTENSION, _API, _CONTEXT, _ARGUMENTS, _RESULTS, _FUTURE = 1, 2, 3, 9, 14, 21  # XLA_FFI_CallFrame
_NUMBER = -2  # From the buffers of the arguments or results to their number.
_DATA = 3  # XLA_FFI_Buffer
_EXTENSION_TYPE, _METADATA, _IS_METADATA = 1, 3, 1  # XLA_FFI_Metadata_Extension
_VERSION_OF_METADATA, _VERSION_OF_API = 3, 4
_FUNCTIONS = {  # XLA_FFI_Api
    "Error_Destroy": 8,
    "ThreadPool_Schedule": 17,
    "ThreadPool_NumThreads": 18,
    "Future_Create": 19,
    "Future_SetAvailable": 20,
}

# The words in front of the task list's own frame.
_THREADS, _ITS_API, _ITS_FUTURE, _OWN = range(4)
_handlers: dict[str, tuple[int, np.ndarray]] = {}  # By name, with the addresses that each reads.


class Handler(NamedTuple):
    """The name is the same in every process, since XLA may keep compiled programs on disk."""

    name: str
    address: int


def frame_of(tasks: TaskList) -> np.ndarray:
    """The start of what the threads of one call share. An address for each buffer follows it."""
    frame = np.zeros(_OWN + ADDRESSES, np.int64)
    frame[[_THREADS, _OWN + COUNT]] = tasks.elements // LEAST_PER_THREAD, tasks.head[COUNT]
    return frame


def handler(tasks: TaskList | None) -> Handler:
    """One serves all lists with these kernels. It is a copy of the same code, with their addresses.

    Without a list, it only shows whether XLA takes handlers.
    """
    code = tasks.code if tasks else np.zeros(KERNELS, np.int64)
    digests = (each.digest for each in ((tasks.worker, *tasks.kernels.values()) if tasks else ()))
    if (name := _name(_text(), *digests)) not in _handlers:
        engine = load(_text())
        pointer = ctypes.c_int64.from_address(engine.get_global_value_address("code"))
        pointer.value = code.ctypes.data
        _handlers.setdefault(name, (engine.get_function_address("kernel"), code))
    return Handler(name, _handlers[name][0])


@cache
def scalar_handler(function: Function) -> Handler:
    """It takes each of the function's inputs, and gives one array of its outputs."""
    build = define(module := ir.Module(), "kernel", INDEX, 1)
    (frame,), ops = build.function.args, VectorOps(build, 1)
    _emit_version(build, frame)
    values = {
        name: elements.load(ops, _data(build, frame, _ARGUMENTS, at), 0, dtype)
        for at, (name, dtype) in enumerate(function.inputs.items())
    }
    for at, result in enumerate(function(ops, values).values()):
        elements.store(ops, _data(build, frame, _RESULTS, 0), at, result)
    build.ret(INDEX(0))
    return _loaded(str(module))


@cache
def swap_handler(dtype: str) -> Handler:
    """Memory of the process, for guesses: any run may change it, so no value may depend on it.

    It takes a place below `PLACES` and a number, stores that there, and gives what was there.
    """
    memory = ir.GlobalVariable(module := ir.Module(), ir.ArrayType(INDEX, PLACES), "memory")
    memory.initializer = ir.Constant(memory.value_type, None)
    build = define(module, "kernel", INDEX, 1)
    (frame,), ops = build.function.args, VectorOps(build, 1)
    _emit_version(build, frame)
    place, new = (_data(build, frame, _ARGUMENTS, at) for at in range(2))
    cell = build.ptrtoint(memory, INDEX), word(build, place, 0)
    elements.store(ops, _data(build, frame, _RESULTS, 0), 0, elements.load(ops, *cell, dtype))
    elements.store(ops, *cell, elements.load(ops, new, 0, dtype))
    build.ret(INDEX(0))
    return _loaded(str(module))


@cache
def _loaded(text: str) -> Handler:
    """XLA refuses a second address for a name."""
    return Handler(_name(text), load(text).get_function_address("kernel"))


def _name(*texts: str) -> str:
    return f"lion_suite_{hashlib.sha256(''.join(texts).encode()).hexdigest()[:16]}"


def _data(build: Any, frame: Any, buffers: int, at: Any) -> Any:
    return word(build, word(build, word(build, frame, buffers), at), _DATA)


@cache
def _text() -> str:
    module = ir.Module()
    code = ir.GlobalVariable(module, INDEX, "code")
    code.initializer = INDEX(0)
    share = define(module, "share", ir.VoidType(), 1)
    _emit_share(share, *share.function.args)
    entry = define(module, "kernel", INDEX, 1)
    _emit_version(entry, *entry.function.args)
    _emit_call(entry, entry.load(code), share.function, *entry.function.args)
    return str(module)


def _emit_version(build: Any, frame: Any) -> None:
    """XLA asks for it when a handler is registered, and refuses one that it cannot serve."""
    extension = word(build, frame, _EXTENSION)
    with build.if_then(build.icmp_unsigned("!=", extension, INDEX(0))):
        kind = build.load(element(build, extension, 2 * _EXTENSION_TYPE, _INT))
        with build.if_then(build.icmp_signed("==", kind, _INT(_IS_METADATA))):
            api, metadata = word(build, frame, _API), word(build, extension, _METADATA)
            minor = variable(build, _INT(_OLDEST_MINOR))
            with build.if_then(build.icmp_unsigned("!=", api, INDEX(0))):  # JAX 0.8 passes none.
                own = build.load(element(build, api, 2 * _VERSION_OF_API + 1, _INT))
                build.store(least(build, own, _INT(_MINOR)), minor)
            # The traits follow the version.
            for at, number in enumerate([_INT(_MAJOR), build.load(minor), _INT(0)]):
                build.store(number, element(build, metadata, 2 * _VERSION_OF_METADATA + at, _INT))
            build.ret(INDEX(0))


def _emit_call(build: Any, code: Any, share: Any, frame: Any) -> None:
    api, context = (word(build, frame, at) for at in (_API, _CONTEXT))
    data, place = partial(_data, build, frame), variable(build, INDEX(_OWN + ADDRESSES))
    work = data(_RESULTS, build.sub(word(build, frame, _RESULTS + _NUMBER), INDEX(1)))
    for at in range(_OWN + ADDRESSES):
        build.store(word(build, data(_ARGUMENTS, 0), at), element(build, work, at))
    for buffers, first in ((_ARGUMENTS, 2), (_RESULTS, 0)):
        with counting(build, INDEX(first), word(build, frame, buffers + _NUMBER), 1) as at:
            build.store(data(buffers, at), element(build, work, build.load(place)))
            build.store(build.add(build.load(place), INDEX(1)), place)
    for at, number in {_ITS_API: api, _OWN + CODE: code, _OWN + TASKS: data(_ARGUMENTS, 1)}.items():
        build.store(number, element(build, work, at))

    available = variable(build, INDEX(1))
    _ask(build, api, "ThreadPool_NumThreads", context, build.ptrtoint(available, INDEX))
    threads = least(build, build.load(available), word(build, work, _THREADS))
    with build.if_then(build.icmp_signed(">", threads, INDEX(1))):
        _, future = _ask(build, api, "Future_Create", INDEX(0))
        build.store(future, element(build, frame, _FUTURE))
        build.store(future, element(build, work, _ITS_FUTURE))
        build.store(threads, element(build, work, _THREADS))
        with counting(build, INDEX(1), threads, 1):
            task = build.ptrtoint(share, INDEX)
            failed, _ = _ask(build, api, "ThreadPool_Schedule", context, task, work)
            with build.if_then(failed):
                build.call(share, [work])
    build.call(share, [work])
    build.ret(INDEX(0))


def _emit_share(build: Any, work: Any) -> None:
    """One thread's part. Once it has counted itself out, XLA may free the frame."""
    code, api, future = (word(build, work, at) for at in (_OWN + CODE, _ITS_API, _ITS_FUTURE))
    call(build, word(build, code, WORKER), build.add(work, INDEX(8 * _OWN)))
    with build.if_then(build.icmp_unsigned("!=", future, INDEX(0))):
        left = build.atomic_rmw("sub", element(build, work, _THREADS), INDEX(1), "acq_rel")
        with build.if_then(build.icmp_signed("==", left, INDEX(1))):
            _ask(build, api, "Future_SetAvailable", future)
    build.ret_void()


def _ask(build: Any, api: Any, name: str, *fields: Any) -> tuple[Any, Any]:
    """Call one of XLA's functions. Returns whether it failed, and its last field afterwards."""
    error, last = _invoke(build, api, name, fields)
    failed = build.icmp_unsigned("!=", error, INDEX(0))
    with build.if_then(failed):
        _invoke(build, api, "Error_Destroy", [error])
    return failed, last


def _invoke(build: Any, api: Any, name: str, fields: Sequence[Any]) -> tuple[Any, Any]:
    """Each takes one struct, which begins with its size and an extension."""
    words = [INDEX(8 * (len(fields) + 2)), INDEX(0), *fields]
    with build.goto_entry_block():
        struct = build.ptrtoint(build.alloca(INDEX, len(words)), INDEX)
    for at, number in enumerate(words):
        build.store(number, element(build, struct, at))
    result = call(build, word(build, api, _FUNCTIONS[name]), struct, result=INDEX)
    return result, word(build, struct, len(words) - 1)
