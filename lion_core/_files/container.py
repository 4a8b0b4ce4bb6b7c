"""The one file format: safetensors, with a header of canonical JSON under a single metadata key."""

import functools
import json
import os
import shutil
import stat
import struct
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from .._ir.dtypes import COMPLEX, real, to_numpy
from .._util import strict_json
from .._util.lazy import Lazy, Stored
from .._util.lists import one_line
from .mapped import Mapped, displace
from .streaming import save_file

StrPath = str | os.PathLike[str]

#: The newest version of each kind of file. Every older one must stay readable.
VERSIONS = {"vector": 1, "snapshot": 3, "trace": 1}
MAX_HEADER_BYTES = 32 * 2**20

_KEY = "lion-suite"
_DAMAGED = "is damaged: its header"
_WORKSPACE = ".lion-suite.partial"


def write(
    path: StrPath,
    kind: str,
    header: Mapping[str, Any],
    tensors: Mapping[str, np.ndarray | Stored],
    mode: int | None = None,
    version: int = 1,
) -> None:
    """Write a file in one piece or not at all. Equal contents give equal bytes.

    A symbolic link is followed. Without a `mode`, a file that is replaced hands on its own.
    """
    stored = {name: _as_reals(tensor) for name, tensor in tensors.items()}
    pairs = sorted(name for name, tensor in tensors.items() if tensor.dtype.name in COMPLEX)
    full = {**header, "kind": kind, "version": version, "complex": pairs}
    text = json.dumps(full, sort_keys=True, separators=(",", ":"), allow_nan=False)

    target = Path(os.path.realpath(path))
    try:
        with refusing(path):
            _parse_header(text)  # Write nothing that we would refuse to read.
            if os.path.lexists(target):
                old = target.stat().st_mode
                if not stat.S_ISREG(old):  # Renaming would replace a pipe or a device.
                    raise FileExistsError("it exists, and is not a regular file")
                mode = old if mode is None else mode
            save = functools.partial(_save, target, stored, text, mode)
            try:
                save(target.with_name(_WORKSPACE))
            except OSError:  # A save beside this one took the workspace over.
                save(target.with_name(f".{uuid.uuid4().hex}.partial"))
    except OSError as error:
        raise type(error)(one_line(f"cannot write {path}: {error.strerror or error}")) from error


def _as_reals(tensor: np.ndarray | Stored) -> Stored:
    """In this machine's byte order, and a complex one with its two parts along a new last axis."""
    own, dtype = to_numpy(tensor.dtype.name), to_numpy(real(tensor.dtype.name))
    shape = (*tensor.shape, 2) if own.name in COMPLEX else tensor.shape
    return Stored(shape, dtype, lambda: np.ascontiguousarray(tensor, own).view(dtype))


def _save(
    target: Path, tensors: dict[str, Stored], text: str, mode: int | None, workspace: Path
) -> None:
    """The workspace is a folder, so that a later save finds what a killed one has left."""
    partial = workspace / uuid.uuid4().hex
    shutil.rmtree(workspace, ignore_errors=True)  # What a killed save has left.
    try:
        workspace.mkdir(0o700)
        partial.touch()
        mode = partial.stat().st_mode if mode is None else mode
        save_file(tensors, partial, {_KEY: text})
        _raw_header(partial)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(stat.S_IMODE(mode))
        displace(target, lambda: partial.replace(target))
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


@contextmanager
def refusing(path: StrPath, verdict: str = "") -> Iterator[None]:
    """Errors about a file's content become one short line of text that starts with its path."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{one_line(path)} {verdict}{one_line(error)}") from None


class File(Lazy):
    """An open file: its checked `header`, and its tensors, each read when it is asked for."""

    def __init__(self, path: StrPath, kind: str | None = None) -> None:
        """Raises ValueError unless the file is ours, whole, readable, and of that `kind`."""
        self.path = Path(path)
        with refusing(path):
            raw = _raw_header(self.path)
            try:
                file = Mapped(self.path)
            except SafetensorError as error:
                raise ValueError(f"is truncated or damaged: {error}") from None
            strict_json.loads(raw, _DAMAGED)  # safetensors lets the last of two keys win.
            self.header = _parse_header(file.metadata.get(_KEY))
            if kind is not None and self.header["kind"] != kind:
                raise ValueError(f"is a {self.header['kind']} file, not a {kind} file")
        # Readers that held `self` would keep the file open until the next garbage collection.
        source = file, self.path, frozenset(self.header["complex"])
        super().__init__({name: functools.partial(_read, *source, name) for name in file.names})


def _read(file: Mapped, path: Path, complex_names: frozenset[str], name: str) -> np.ndarray:
    with refusing(path, "is damaged: "):
        try:
            tensor = file.read(name)
        except (AttributeError, SafetensorError):
            raise ValueError(f"{name!r} has a dtype that NumPy lacks") from None
        if name not in complex_names:
            return tensor
        if tensor.dtype.name not in COMPLEX.values() or tensor.shape[-1:] != (2,):
            raise ValueError(f"{name!r} does not hold pairs of reals")
    return tensor.view(f"complex{16 * tensor.itemsize}")[..., 0]


def checksum(array: np.ndarray) -> int:
    """The CRC-32 of the elements in C order."""
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def header_field(fields: Any, name: str, *kinds: type) -> Any:
    """An entry of a header or of a dict within it, which must be of one of these types."""
    if not isinstance(fields, dict) or name not in fields:
        raise ValueError(f"{name!r} is missing from its header")
    if type(fields[name]) not in kinds:
        raise TypeError(f"{name!r} in its header is a {type(fields[name]).__name__}")
    return fields[name]


def _raw_header(path: Path) -> bytes:
    if path.is_fifo():  # Opening it would wait for a writer.
        raise ValueError("is a pipe, not a regular file")
    with path.open("rb") as file:
        start = file.read(9)
        if len(start) < 9:
            raise ValueError("is empty or truncated")
        if start[8:] != b"{":
            raise ValueError("is not a lion-suite file: it is not in the safetensors format")
        (length,) = struct.unpack("<Q", start[:8])
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"has {length} bytes of metadata; the limit is {MAX_HEADER_BYTES}")
        file.seek(8)
        return file.read(length)


def _parse_header(text: str | None) -> dict[str, Any]:
    if text is None:
        raise ValueError("is a safetensors file, but not one of lion-suite's")
    header = strict_json.loads(text, _DAMAGED)
    fields = header if isinstance(header, dict) else {}
    kind, version, pairs = (fields.get(name) for name in ("kind", "version", "complex"))
    if not isinstance(kind, str) or type(version) is not int or version < 1:
        raise ValueError("is damaged: its header has no kind and version")
    if version > VERSIONS.get(kind, 0):
        raise ValueError(
            f"is a {kind!r} file of version {version}, which is newer than this "
            "lion-suite can read: upgrade lion-suite"
        )
    if not isinstance(pairs, list) or not all(isinstance(name, str) for name in pairs):
        raise ValueError("is damaged: its header does not list the complex tensors")
    return fields
