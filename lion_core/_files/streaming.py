"""Writing a safetensors file one tensor at a time. The library's writer wants all at once."""

import json
import math
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._util.lazy import Stored
from .._util.progress import progress

#: The format's name for each dtype, in the order in which the library writes them.
DTYPES = {
    "uint64": "U64",
    "int64": "I64",
    "float64": "F64",
    "float32": "F32",
    "uint32": "U32",
    "int32": "I32",
    "bfloat16": "BF16",
    "float16": "F16",
    "uint16": "U16",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}


def save_file(
    tensors: Mapping[str, np.ndarray | Stored], path: Path, metadata: Mapping[str, str]
) -> None:
    """The same bytes as from `safetensors.numpy.save_file`."""
    for name, tensor in tensors.items():
        if tensor.dtype.name not in DTYPES:
            raise OSError(f"the format has no dtype {tensor.dtype.name}, which {name!r} has")
    order = sorted(tensors, key=lambda name: ([*DTYPES].index(tensors[name].dtype.name), name))
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in order:
        shape, dtype = tensors[name].shape, tensors[name].dtype
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": DTYPES[dtype.name], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in progress(order, "writing"):
            start = file.tell()
            size = file.write(np.ascontiguousarray(tensors[name]).reshape(-1).view(np.uint8).data)
            if size > 2**20 and hasattr(os, "posix_fadvise"):  # The disk starts now, not at fsync.
                os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)
