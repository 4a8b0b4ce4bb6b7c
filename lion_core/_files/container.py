"""The one file format: safetensors, with a header of canonical JSON under a single metadata key."""

import functools
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from .._define.registry import Unknown
from .._util import strict_json
from .._util.dtypes import COMPLEX, real, to_numpy
from .._util.lazy import Lazy, Stored
from .._util.lists import one_line
from . import formats
from .mapped import Mapped
from .replacing import StrPath as StrPath
from .replacing import write_whole
from .streaming import save_file

#: The newest version of each kind of file. Every older one must stay readable.
VERSIONS = {"vector": 1, "snapshot": 3, "trace": 1}
MAX_HEADER_BYTES = 32 * 2**20

_KEY = "lion-suite"
_DAMAGED = "is damaged: its header"


def write(
    path: StrPath,
    kind: str,
    header: Mapping[str, Any],
    tensors: Mapping[str, np.ndarray | Stored],
    mode: int | None = None,
    version: int = 1,
) -> None:
    """Write a file as `write_whole` does. Equal contents give equal bytes."""
    stored = {name: _as_reals(tensor) for name, tensor in tensors.items()}
    pairs = sorted(name for name, tensor in tensors.items() if tensor.dtype.name in COMPLEX)
    full = {**header, "kind": kind, "version": version, "complex": pairs}
    text = json.dumps(full, sort_keys=True, separators=(",", ":"), allow_nan=False)

    def fill(partial: Path) -> None:
        save_file(stored, partial, {_KEY: text})
        _raw_header(partial)

    with refusing(path):
        _parse_header(text)  # Write nothing that we would refuse to read.
        write_whole(path, fill, mode)


def _as_reals(tensor: np.ndarray | Stored) -> Stored:
    """In this machine's byte order, and a complex one with its two parts along a new last axis."""
    own, dtype = to_numpy(tensor.dtype.name), to_numpy(real(tensor.dtype.name))
    shape = (*tensor.shape, 2) if own.name in COMPLEX else tensor.shape
    return Stored(shape, dtype, lambda: np.ascontiguousarray(tensor, own).view(dtype))


@contextmanager
def refusing(path: StrPath, verdict: str = "") -> Iterator[None]:
    """Errors about a file's content become one short line of text that starts with its path."""
    try:
        yield
    except Unknown as error:
        raise Unknown(f"{one_line(path)} cannot be read here: {one_line(error)}") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{one_line(path)} {verdict}{one_line(error)}") from None


class File(Lazy):
    """An open file: its checked `header`, and its tensors, each read when it is asked for.

    Attributes:
        views: The same tensors, to be read and soon let go. A snapshot's or trace's are not copied.
    """

    def __init__(self, path: StrPath, kind: str | None = None) -> None:
        """Raises ValueError unless the file is ours, whole, readable, and of that `kind`."""
        self.path = Path(path)
        with refusing(path):
            self.header = _header_of(self.path)
            if kind is not None and self.header["kind"] != kind:
                raise ValueError(f"is a {self.header['kind']} file, not a {kind} file")
            try:
                file = Mapped(self.path, viewed=kind in ("snapshot", "trace"))
            except SafetensorError as error:
                raise ValueError(f"is damaged: {error}") from None
        # Readers that held `self` would keep the file open until the next garbage collection.
        source = self.path, frozenset(self.header["complex"])
        super().__init__({x: functools.partial(_read, file.read, *source, x) for x in file.names})
        self.views = Lazy({x: functools.partial(_read, file.view, *source, x) for x in file.names})


def _read(
    read: Callable[[str], np.ndarray], path: Path, complex_names: frozenset[str], name: str
) -> np.ndarray:
    with refusing(path, "is damaged: "):
        try:
            tensor = read(name)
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


def own_header(path: Path) -> dict[str, Any]:
    """Empty unless the file is one of ours, whole and of a version that we know."""
    with suppress(ValueError, OSError):
        return _header_of(path)
    return {}


def _header_of(path: Path) -> dict[str, Any]:
    raw = _raw_header(path)
    entries = strict_json.loads(raw, "is no safetensors file after all: its header")
    formats.check_whole(entries, len(raw), path.stat().st_size)
    metadata = entries.get("__metadata__")
    if not isinstance(metadata, dict) or not isinstance(metadata.get(_KEY), str):
        raise ValueError(
            "is a safetensors file of plain tensors, such as weights, but not one of lion-suite's"
        )
    return _parse_header(metadata[_KEY])


def _raw_header(path: Path) -> bytes:
    if path.is_fifo():  # Opening it would wait for a writer.
        raise ValueError("is a pipe, not a regular file")
    with path.open("rb") as file:
        start = file.read(formats.START)
        if (known := formats.format_of(start)) != formats.SAFETENSORS:
            if formats.may_be_cut(start):
                raise ValueError(f"is empty or truncated: it has {len(start)} bytes")
            what = f"{known}, and " if known else ""
            raise ValueError(f"is not a lion-suite file: it is {what}not in the safetensors format")
        if (length := int.from_bytes(start[:8], "little")) > MAX_HEADER_BYTES:
            raise ValueError(f"has {length} bytes of metadata; the limit is {MAX_HEADER_BYTES}")
        file.seek(8)
        return file.read(formats.header_length(start, path.stat().st_size))


def _parse_header(text: str) -> dict[str, Any]:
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
