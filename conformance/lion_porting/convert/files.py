"""Reading parts of large files. Nothing is mapped, so what has been read can leave memory."""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from lion_core._files import container, formats
from lion_core._files.streaming import DTYPES
from lion_core._util import strict_json
from lion_core._util.dtypes import to_numpy
from lion_core._util.lazy import Stored
from lion_core._util.lists import listed, one_line

_CHUNK = 2**20
_REMEDIES = {
    "before 1.6": "load it and save it again",
    "HDF5": "a Keras file must be named NAME.keras or NAME.weights.h5",
    "MessagePack": "restore it, and save it with orbax or take a snapshot",
    "archive": "unpack it first",
}


class Unreadable(ValueError):
    """Its message names the file."""


@contextmanager
def damage_in(path: Path) -> Iterator[None]:
    """Any structure may be wrong in a file, so every error becomes one line that names it."""
    try:
        yield
    except (Unreadable, ImportError, Warning):
        raise
    except Exception as error:
        worded = isinstance(error, ValueError | TypeError | OSError)
        unexpected = f"it is not laid out as expected ({type(error).__name__}: {error})"
        cause = error if worded else unexpected
        raise Unreadable(f"cannot convert {one_line(path)}: {one_line(cause, 800)}") from None


def stored(path: Path, shape: Any, dtype: np.dtype, read: Callable[[], np.ndarray]) -> Stored:
    return Stored(tuple(map(int, shape)), dtype, damage_in(path)(read))


class Span(NamedTuple):
    """Some bytes of a file."""

    path: Path
    start: int
    size: int

    @classmethod
    def of(cls, path: Path) -> "Span":
        if not path.is_file():
            raise ValueError(f"{path.name} is {'no regular file' if path.exists() else 'missing'}")
        span = cls(path, 0, path.stat().st_size)
        if pointer := formats.pointer_in(span.first_bytes()):
            raise ValueError(f"{path.name} is {pointer}")
        return span

    def first_bytes(self) -> bytes:
        return self.part(0, min(self.size, formats.START)).bytes(1)

    def part(self, start: int, size: int) -> "Span":
        if min(start, size) < 0:
            raise ValueError(f"{self.path.name} is damaged: it lists data before its own start")
        if start + size > self.size:
            raise ValueError(f"{self.path.name} is too short: truncated, or from another save")
        return Span(self.path, self.start + start, size)

    def array(self, dtype: Any = np.uint8) -> np.ndarray:
        data = np.fromfile(self.path, np.uint8, self.size, offset=self.start)
        if data.size != self.size:
            raise ValueError(f"{self.path.name} is truncated")
        return data.view(dtype)

    def bytes(self, limit: int) -> bytes:
        """`limit` is in MiB."""
        if self.size > limit * 2**20:
            raise ValueError(f"{self.path.name} has more than {limit} MiB of metadata, the limit")
        return self.array().tobytes()


class Window(io.RawIOBase):
    """A span as a file."""

    def __init__(self, span: Span) -> None:
        self._span, self._at = span, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, (0, self._at, self._span.size)[whence] + offset)
        return self._at

    def readinto(self, buffer: Any) -> int:
        with self._span.path.open("rb", buffering=0) as file:
            file.seek(self._span.start + self._at)
            done = file.readinto(memoryview(buffer)[: max(0, self._span.size - self._at)]) or 0
        self._at += done
        return done


class Archive:
    """A zip file without compression, as torch and Keras write."""

    def __init__(self, span: Span) -> None:
        try:
            self.entries = {x.filename: x for x in zipfile.ZipFile(Window(span)).infolist()}
        except zipfile.BadZipFile:
            self.entries = {}
        # zipfile also finds an archive at the end of another file, such as a tar archive.
        if not self.entries or formats.format_of(span.first_bytes()) != formats.ZIP:
            raise ValueError(f"{span.path.name} is {_instead_of_zip(span)}")
        self._span, self._sound = span, set[str]()

    def described(self) -> str:
        if all(name.endswith(".npy") for name in self.entries):
            return "an .npz file of NumPy arrays"
        return f"a zip archive of {listed(list(self.entries))}"

    def unchecked(self, name: str) -> Span:
        if (entry := self.entries.get(name)) is None:
            raise ValueError(f"{self._span.path.name} lacks {name}: it is {self.described()}")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name} in {self._span.path.name} has been compressed")
        lengths = struct.unpack("<HH", self._span.part(entry.header_offset + 26, 4).bytes(1))
        return self._span.part(entry.header_offset + 30 + sum(lengths), entry.file_size)

    def checked(self, name: str) -> Span:
        """torch can be told to write 0 for each checksum."""
        span, crc = self.unchecked(name), 0
        if name not in self._sound and self.entries[name].CRC:
            for start in range(0, span.size, _CHUNK):
                crc = zlib.crc32(span.part(start, min(_CHUNK, span.size - start)).array().data, crc)
            if crc != self.entries[name].CRC:
                raise ValueError(f"it is damaged: {name} fails its checksum")
            self._sound.add(name)
        return span


def _instead_of_zip(span: Span) -> str:
    start = span.first_bytes()
    if formats.may_be_cut(start):
        return f"empty or truncated: it has {len(start)} bytes"
    known = formats.format_of(start)
    if known == formats.ZIP:
        is_empty = start.startswith(b"PK\5\6")
        return "an empty zip archive" if is_empty else "truncated: its zip directory is missing"
    if known == formats.SAFETENSORS:
        if kind := container.own_header(span.path).get("kind"):
            return f"a {kind} file of lion-suite's already, which `lion-suite inspect` shows"
        return (
            f"{known}: plain tensors, such as a model's weights. "
            "Name the checkpoint that has the optimizer's state"
        )
    if known is None:
        return "in no checkpoint's format"
    remedy = next((f": {x}" for word, x in _REMEDIES.items() if word in known), "")
    return f"{known}, which is not read{remedy}"


def check_fetched(folder: Path) -> None:
    """Refuses a folder in which a pointer stands for a file."""
    for path in folder.rglob("*"):
        if path.is_file() and path.stat().st_size < formats.START:
            Span.of(path)


def read_json(span: Span) -> Any:
    """Configurations nest deeply, and a log may hold NaN."""
    return strict_json.loads(span.bytes(256), span.path.name, depth=100)


def safetensors_in(path: Path) -> dict[str, Stored]:
    """Without those whose dtype NumPy lacks."""
    span = Span.of(path)
    start = span.first_bytes()
    if (known := formats.format_of(start)) != formats.SAFETENSORS:
        what = "empty or truncated" if formats.may_be_cut(start) else known or "of another format"
        raise ValueError(f"{path.name} is {what}, and no safetensors file")
    with container.refusing(path.name):
        length = formats.header_length(start, span.size)
    entries = read_json(span.part(8, length))
    with container.refusing(path.name):
        formats.check_whole(entries, length, span.size)
        try:
            safe_open(path, "numpy")  # It checks the rest of the header against the file.
        except SafetensorError as error:
            raise ValueError(f"is refused by safetensors: {error}") from None
    found, dtypes = {}, {code: to_numpy(name) for name, code in DTYPES.items()}
    for name, about in entries.items():
        if name != "__metadata__" and (dtype := dtypes.get(about["dtype"])) is not None:
            shape, offset = about["shape"], 8 + length + about["data_offsets"][0]
            data = span.part(offset, math.prod(shape) * dtype.itemsize)
            found[name] = stored(path, shape, dtype, partial(_shaped, data, dtype, shape))
    return found


def _shaped(span: Span, dtype: np.dtype, shape: list[int]) -> np.ndarray:
    return span.array(dtype).reshape(shape)
