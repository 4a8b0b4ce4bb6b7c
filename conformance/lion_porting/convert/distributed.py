"""A folder of `torch.distributed.checkpoint`, as the dict that was saved."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lion_core._ir.dtypes import SUPPORTED, to_numpy

from . import pickles, torch_file
from .files import Span, stored

_Chunks = dict[tuple[int, ...], Span]


def load(folder: Path) -> dict[Any, Any]:
    shards = sum(x.stat().st_size for x in folder.iterdir() if x.suffix == ".distcp") // 1024
    metadata = pickles.loads(Span.of(folder / ".metadata").bytes(pickles.LIMIT), {}, shards).state
    chunks: dict[str, _Chunks] = {}
    for index, where in metadata["storage_data"].items():
        name = where.state["relative_path"]
        if where.state.get("transform_descriptors") or Path(name).name != name:
            raise ValueError(f"{name} is not a plain file of this folder")
        span = Span.of(folder / name).part(where.state["offset"], where.state["length"])
        chunks.setdefault(index.state["fqn"], {})[index.state.get("offset") or ()] = span
    tree: dict[Any, Any] = {}
    for name, about in metadata["state_dict_metadata"].items():
        *parents, last = (metadata["planner_data"] or {}).get(name, [name])
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        is_tensor = about.name.endswith("TensorStorageMetadata")
        own = chunks[name]
        node[last] = _tensor(folder, name, about.state, own) if is_tensor else _object(own)
    return _with_lists(tree)


def _object(chunks: _Chunks) -> Any:
    return torch_file.load_from(chunks[()])


def _tensor(folder: Path, name: str, about: dict[str, Any], chunks: _Chunks) -> Any:
    dtype = about["properties"].state[0].name.removeprefix("torch.")
    if dtype not in (*SUPPORTED, "int8", "int16", "int32", "int64"):
        return pickles.Inert()
    shape, boxes = about["size"], {x.state["offsets"]: x.state["sizes"] for x in about["chunks"]}
    boxes = {start: sizes for start, sizes in boxes.items() if all(sizes)}
    held = sum(span.size for span in chunks.values())
    if sum(map(math.prod, boxes.values())) != math.prod(shape) or math.prod(shape) > held:
        raise ValueError(f"its shards do not cover {name!r}")
    read = partial(_joined, shape, to_numpy(dtype), [(s, n, chunks[s]) for s, n in boxes.items()])
    return stored(folder, shape, to_numpy(dtype), read)


def _joined(shape: Any, dtype: np.dtype, boxes: list[tuple[Any, Any, Span]]) -> np.ndarray:
    if len(boxes) == 1:
        return np.asarray(torch_file.load_from(boxes[0][2]), dtype).reshape(shape)
    whole = np.zeros(shape, dtype)
    for starts, sizes, span in boxes:
        box = tuple(slice(start, start + n) for start, n in zip(starts, sizes, strict=True))
        whole[box] = np.asarray(torch_file.load_from(span)).reshape(sizes)
    return whole


def _with_lists(node: Any) -> Any:
    """A list's items were saved under their indices. Every dict's keys became strings."""
    if type(node) is not dict:
        return node
    if node and node.keys() == set(range(len(node))):
        return [_with_lists(node[at]) for at in range(len(node))]
    return {key: _with_lists(child) for key, child in node.items()}
