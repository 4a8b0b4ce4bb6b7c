"""A pass as a handler of XLA's foreign function interface. It runs without Python.

A call's arguments are the `agenda`, the table and the scalars of `Layout`, and then the tensors of
each operand that the pass reads. Its results are the agenda, the table and the tensors of each
operand that it stores. What is among both must be aliased. It fills in the table's addresses
itself, and shares the chunks with XLA's own threads. No thread waits for another: the last to
finish fulfils the call's future.
"""

import hashlib
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from ..._compile.layout import Layout
from ..._compile.passes import Pass
from . import loop
from .building import INDEX, counting, element, variable
from .compiler import define, load
from .launch import chunks_of
from .threads import LEAST_PER_THREAD

_INT = ir.IntType(32)

# XLA's c_api.h, whose structs only grow within a major version. Fields are counted in 64-bit words.
_MAJOR, _OLDEST_MINOR, _MINOR = 0, 1, 3
_EXTENSION, _API, _CONTEXT, _ARGUMENTS, _RESULTS, _FUTURE = 1, 2, 3, 9, 14, 21  # XLA_FFI_CallFrame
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

# The agenda's words. `loop.emit`'s queue comes last.
_TENSORS, _THREADS, _TABLE, _SCALARS, _ITS_API, _ITS_FUTURE, _QUEUE = range(7)
_FIRST_READ, _FIRST_STORED = 3, 2  # Where the tensors begin among the arguments and the results.


class Handler(NamedTuple):
    """The name is the same in every process, since XLA may keep compiled programs on disk."""

    name: str
    address: int


def agenda(sizes: Sequence[int]) -> np.ndarray:
    """What the threads of one call share, for tensors of these sizes."""
    head, rows = np.zeros(_QUEUE + 2, np.int64), chunks_of(sizes)
    head[[_TENSORS, _THREADS, _QUEUE + 1]] = len(sizes), sum(sizes) // LEAST_PER_THREAD, len(rows)
    return np.concatenate([head, rows.ravel()])


@cache
def handler(sweep: Pass) -> Handler:
    module = ir.Module()
    share = define(module, "share", ir.VoidType(), 1)
    share.function.attributes.add("noinline")
    _emit_share(share, sweep, *share.function.args)
    entry = define(module, "kernel", INDEX, 1)
    _emit_version(entry, *entry.function.args)
    _emit_call(entry, sweep, share.function, *entry.function.args)
    text = str(module)
    return Handler(f"lion_suite_{hashlib.sha256(text.encode()).hexdigest()[:16]}", load(text))


def _emit_version(build: Any, frame: Any) -> None:
    """XLA asks for it when a handler is registered, and refuses one that it cannot serve."""
    extension = _read(build, frame, _EXTENSION)
    with build.if_then(build.icmp_unsigned("!=", extension, INDEX(0))):
        kind = build.load(element(build, extension, 2 * _EXTENSION_TYPE, _INT))
        with build.if_then(build.icmp_signed("==", kind, _INT(_IS_METADATA))):
            api, metadata = _read(build, frame, _API), _read(build, extension, _METADATA)
            minor = variable(build, _INT(_OLDEST_MINOR))
            with build.if_then(build.icmp_unsigned("!=", api, INDEX(0))):  # JAX 0.8 passes none.
                own = build.load(element(build, api, 2 * _VERSION_OF_API + 1, _INT))
                build.store(_least(build, own, _INT(_MINOR)), minor)
            # The traits follow the version.
            for at, number in enumerate([_INT(_MAJOR), build.load(minor), _INT(0)]):
                build.store(number, element(build, metadata, 2 * _VERSION_OF_METADATA + at, _INT))
            build.ret(INDEX(0))


def _emit_call(build: Any, sweep: Pass, share: Any, frame: Any) -> None:
    layout, api, context = Layout.of(sweep), *(_read(build, frame, at) for at in (_API, _CONTEXT))
    stored = [name for name in layout.operands if name in sweep.body.outputs]

    def data(buffers: int, at: Any) -> Any:
        return _read(build, _read(build, _read(build, frame, buffers), at), _DATA)

    work, table, scalars = (data(_ARGUMENTS, at) for at in range(_FIRST_READ))
    for at, word in {_TABLE: table, _SCALARS: scalars, _ITS_API: api}.items():
        build.store(word, element(build, work, at))
    tensors = _read(build, work, _TENSORS)
    with counting(build, INDEX(0), tensors, 1) as tensor:
        row = build.mul(tensor, INDEX(len(layout.columns)))
        for column, name in enumerate(layout.operands):
            if name in stored:
                buffers, first, place = _RESULTS, _FIRST_STORED, stored.index(name)
            else:
                buffers, first, place = _ARGUMENTS, _FIRST_READ, column
            at = build.add(build.mul(tensors, INDEX(place)), build.add(tensor, INDEX(first)))
            build.store(data(buffers, at), element(build, table, build.add(row, INDEX(column))))

    available = variable(build, INDEX(1))
    _ask(build, api, "ThreadPool_NumThreads", context, build.ptrtoint(available, INDEX))
    threads = _least(build, build.load(available), _read(build, work, _THREADS))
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


def _emit_share(build: Any, sweep: Pass, work: Any) -> None:
    """One thread's part. Once it has counted itself out, XLA may free the agenda."""
    table, scalars, api, future = (
        _read(build, work, at) for at in (_TABLE, _SCALARS, _ITS_API, _ITS_FUTURE)
    )
    scratch = build.ptrtoint(build.alloca(ir.IntType(8), loop.scratch_bytes(sweep)), INDEX)
    loop.emit(build, sweep, table, scalars, build.add(work, INDEX(8 * _QUEUE)), scratch)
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
    for at, word in enumerate(words):
        build.store(word, element(build, struct, at))
    kind = ir.FunctionType(INDEX, [INDEX]).as_pointer()
    result = build.call(build.inttoptr(_read(build, api, _FUNCTIONS[name]), kind), [struct])
    return result, _read(build, struct, len(words) - 1)


def _read(build: Any, address: Any, word: Any) -> Any:
    return build.load(element(build, address, word))


def _least(build: Any, a: Any, b: Any) -> Any:
    return build.select(build.icmp_signed("<", a, b), a, b)
