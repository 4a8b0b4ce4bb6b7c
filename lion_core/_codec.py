"""The one file format: safetensors, with a header of canonical JSON under a single metadata key."""

import functools
import json
import os
import struct
import uuid
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ._dtypes import COMPLEX, to_numpy
from ._lazy import Lazy

StrPath = str | os.PathLike[str]

#: The newest version of each kind of file. Every older one must stay readable.
VERSIONS = {"vector": 1, "snapshot": 1, "trace": 1}
MAX_HEADER_BYTES = 32 * 2**20
MAX_DEPTH = 16

_KEY = "lion-suite"


def write(
    path: StrPath, kind: str, header: Mapping[str, Any], tensors: Mapping[str, np.ndarray]
) -> None:
    """Write a file in one piece or not at all. Equal contents give equal bytes."""
    stored, pairs = {}, []
    for name, tensor in tensors.items():
        # safetensors writes an array's memory as it lies, whatever its strides and byte order.
        stored[name] = np.asarray(tensor, to_numpy(tensor.dtype.name), order="C")
        if tensor.dtype.name in COMPLEX:
            stored[name] = stored[name][..., None].view(COMPLEX[tensor.dtype.name])
            pairs.append(name)
    full = {**header, "kind": kind, "version": VERSIONS[kind], "complex": sorted(pairs)}
    text = json.dumps(full, sort_keys=True, separators=(",", ":"), allow_nan=False)

    target = Path(path)
    _parse_header(target, text)  # Write nothing that we would refuse to read.
    if target.exists() and not target.is_file():  # Renaming would replace a pipe or a device.
        raise FileExistsError(f"cannot write {target}: it exists, and is not a regular file")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode
        save_file(stored, partial, {_KEY: text})
        partial.chmod(mode)  # safetensors may create its file for the owner alone.
        _check_length(partial, target)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise type(error)(f"cannot write {target}: {error.strerror or error}") from error
    except SafetensorError as error:
        raise OSError(f"cannot write {target}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


class File(Lazy):
    """An open file: its checked `header`, and its tensors, each read when it is asked for."""

    def __init__(self, path: StrPath, kind: str | None = None) -> None:
        """Raises ValueError unless the file is ours, whole, readable, and of that `kind`."""
        self.path = Path(path)
        _check_length(self.path, self.path)
        try:
            file = safe_open(self.path, framework="numpy")
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
        self.header = _parse_header(self.path, (file.metadata() or {}).get(_KEY))
        if kind is not None and self.header["kind"] != kind:
            raise ValueError(f"{path} is a {self.header['kind']} file, not a {kind} file")
        # Readers that held `self` would keep the file open until the next garbage collection.
        source, names = (file, self.path, frozenset(self.header["complex"])), file.keys()
        super().__init__({name: functools.partial(_read, *source, name) for name in names})


def _read(file: Any, path: Path, complex_names: frozenset[str], name: str) -> np.ndarray:
    tensor = file.get_tensor(name)
    if name not in complex_names:
        return tensor
    if tensor.dtype.name not in COMPLEX.values() or tensor.shape[-1:] != (2,):
        raise ValueError(f"{path} is damaged: {name!r} does not hold pairs of reals")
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


def _check_length(path: Path, shown: Path) -> None:
    with path.open("rb") as file:
        start = file.read(9)
    if len(start) < 9:
        raise ValueError(f"{shown} is empty or truncated")
    if start[8:] != b"{":
        raise ValueError(f"{shown} is not a lion-suite file: it is not in the safetensors format")
    (length,) = struct.unpack("<Q", start[:8])
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"{shown} has {length} bytes of metadata; the limit is {MAX_HEADER_BYTES}")


def _parse_header(path: Path, text: str | None) -> dict[str, Any]:
    if text is None:
        raise ValueError(f"{path} is a safetensors file, but not one of lion-suite's")
    too_deep = ValueError(f"{path} has metadata nested more than {MAX_DEPTH} levels deep")
    try:
        header = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{path} is damaged: its header is not JSON ({error})") from None
    if _is_too_deep(header):
        raise too_deep

    fields = header if isinstance(header, dict) else {}
    kind, version, pairs = (fields.get(name) for name in ("kind", "version", "complex"))
    if not isinstance(kind, str) or type(version) is not int or version < 1:
        raise ValueError(f"{path} is damaged: its header has no kind and version")
    if version > VERSIONS.get(kind, 0):
        raise ValueError(
            f"{path} is a {kind!r} file of version {version}, which is newer than this "
            "lion-suite can read: upgrade lion-suite"
        )
    if not isinstance(pairs, list) or not all(isinstance(name, str) for name in pairs):
        raise ValueError(f"{path} is damaged: its header does not list the complex tensors")
    return fields


def _is_too_deep(header: Any) -> bool:
    level = [header]
    for _ in range(MAX_DEPTH):
        nests = [x.values() if isinstance(x, dict) else x for x in level if type(x) in (dict, list)]
        level = [child for nest in nests for child in nest]
    return any(type(x) in (dict, list) for x in level)
