"""What a file is, by its first bytes, for a message about one that is not what was asked for."""

import codecs
import json
import re
from typing import Any

#: The bytes that are needed to tell.
START = 1024
SAFETENSORS, ZIP, HDF5 = "a safetensors file", "a zip archive", "an HDF5 file"

_POINTERS = {
    rb"version https://(git-lfs|hawser)\.github\.com/spec/": (
        "a Git LFS pointer, whose data `git lfs pull` fetches"
    ),
    rb"/annex/objects/": "a git-annex pointer, whose data `git annex get` fetches",
}
_FORMATS = {
    rb'.{4}\0{4}\{(["}\s]|\Z)': SAFETENSORS,
    rb"PK(\x03\x04|\x05\x06)": ZIP,
    rb"\x80[\x02-\x05].{0,9}\x8a\nl\xfc\x9cF\xf9 j": "a file of torch.save from before 1.6",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"\x89HDF\r\n": HDF5,
    rb"\x93NUMPY": "a NumPy array",
    rb"GGUF": "a GGUF model",
    rb".{4}TFL3": "a LiteRT model",
    rb"\x08[\x03-\x14]\x12": "a protocol buffer, such as an ONNX model",
    rb"[\x81-\x8f][\xa1-\xbf][ -~]": "a MessagePack file, such as flax's",
    rb"\x1f\x8b\x08": "a gzip archive",
    rb"BZh[1-9]1AY": "a bzip2 archive",
    rb"\xfd7zXZ\0": "an xz archive",
    rb"\x28\xb5\x2f\xfd": "a zstd archive",
    rb"7z\xbc\xaf": "a 7-Zip archive",
    rb".{257}ustar": "a tar archive",
    rb"\x89PNG|\xff\xd8\xff[\xdb\xe0-\xef]": "a picture",
    rb"%PDF-": "a PDF document",
    rb"(?i)\s*<(!doctype html|html)": "a web page, as a failed download leaves",
}


def pointer_in(start: bytes) -> str | None:
    """What the file is, if it only stands for data that is kept elsewhere."""
    return _first(_POINTERS, start)


def format_of(start: bytes) -> str | None:
    """In words that follow "it is"."""
    if known := _first(_POINTERS | _FORMATS, start):
        return known
    decoder = codecs.getincrementaldecoder(json.detect_encoding(start))("surrogateescape")
    try:
        text = "".join(decoder.decode(start).split())
    except UnicodeError:
        return None
    if len(start) < 2 or not text.isprintable():
        return None
    return "JSON text" if text.startswith(('{"', "[", "{}")) else "text"


def _first(table: dict[bytes, str], start: bytes) -> str | None:
    return next((x for pattern, x in table.items() if re.match(pattern, start, re.DOTALL)), None)


def may_be_cut(start: bytes) -> bool:
    """Whether it is too short to tell, and begins as a safetensors file or a zip archive does."""
    is_length = len(start) < 9 and not any(start[4:]) and not format_of(start)
    return is_length or b"PK\3".startswith(start)


def header_length(start: bytes, size: int) -> int:
    """Of a safetensors file of that size. Raises ValueError if it ends too soon."""
    length = int.from_bytes(start[:8], "little")
    _check_size(size, 8 + length)
    return length


def check_whole(entries: Any, length: int, size: int) -> None:
    """Raises ValueError if a safetensors file ends before the tensors in its header do."""
    offsets = (x.get("data_offsets") for x in entries.values() if isinstance(x, dict))
    ends = [end for pair in offsets if isinstance(pair, list) for end in pair if type(end) is int]
    _check_size(size, 8 + length + max(ends, default=0))


def _check_size(size: int, needed: int) -> None:
    if size < needed:
        raise ValueError(f"is damaged: it is truncated to {size} bytes of {needed}")
