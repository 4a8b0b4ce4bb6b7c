"""A folder of `torch.distributed.checkpoint`, as the dict that was saved."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from lion_core._files.streaming import DTYPES
from lion_core._util.dtypes import SUPPORTED, to_numpy

from . import pickles, torch_file
from .files import Span, read_json, stored

_Shape = tuple[int, ...]
#: By where it starts, each chunk's shape and what opens it.
_Chunks = dict[_Shape, tuple[_Shape, Callable[[], Any]]]

_INTEGERS = ("bool", "uint8", "int8", "int16", "int32", "int64")


def metadata_in(folder: Path) -> list[Path]:
    """With `use_collectives=False`, each rank describes what it has written."""
    ranks = {x.name.removesuffix(".metadata")[2:]: x for x in folder.glob("__*.metadata")}
    own = [ranks[rank] for rank in sorted(filter(str.isdecimal, ranks), key=int)]
    return [folder / ".metadata"] if (folder / ".metadata").exists() else own


def load(folder: Path) -> dict[Any, Any]:
    """Dicts keep the order that they were saved in. Of what ranks share, it is the first's."""
    files = list(folder.glob("*.distcp"))
    described = metadata_in(folder) or [folder / ".metadata"]
    if described != [folder / ".metadata"]:
        ranks = max((int(x.name.split("_")[2]) for x in files), default=0) + 1
        described = [folder / f"__{rank}.metadata" for rank in range(max(ranks, len(described)))]
    shards = sum(x.stat().st_size for x in files) // 1024
    paths: dict[str, Any] = {}
    abouts: dict[str, Any] = {}
    chunks: dict[str, _Chunks] = defaultdict(dict)
    for file in described:
        metadata = pickles.loads(Span.of(file).bytes(pickles.LIMIT), {}, shards).state
        # Only the planner's entries are in order. The others are by the rank that wrote them.
        paths = paths | (metadata["planner_data"] or {})
        abouts = metadata["state_dict_metadata"] | abouts
        for name, own in _chunks(folder, metadata).items():
            chunks[name] = own | chunks[name]
    tree: dict[Any, Any] = {}
    for name in paths | abouts:
        *parents, last = paths.get(name, [name])
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        if abouts[name].name.endswith("TensorStorageMetadata"):
            node[last] = _tensor(folder, name, abouts[name].state, chunks[name], shards)
        else:
            node[last] = chunks[name][()][1]()
    return _with_lists(tree)


def _chunks(folder: Path, metadata: Mapping[str, Any]) -> dict[str, _Chunks]:
    sizes = {
        (name, chunk.state["offsets"]): chunk.state["sizes"]
        for name, about in metadata["state_dict_metadata"].items()
        for chunk in (about.state or {}).get("chunks", ())
    }
    found: dict[str, _Chunks] = defaultdict(dict)
    headers = cache(_header)
    for index, where in metadata["storage_data"].items():
        file = where.state["relative_path"]
        if where.state.get("transform_descriptors") or Path(file).name != file:
            raise ValueError(f"{file} is not a plain file of this folder")
        whole, name = Span.of(folder / file), index.state["fqn"]
        span, start = (
            whole.part(where.state["offset"], where.state["length"]),
            index.state.get("offset") or (),
        )
        found[name][start] = (
            sizes.get((name, start), ()),
            partial(_opened, whole, span, name, headers),
        )
    return found


def _opened(file: Span, span: Span, name: str, headers: Callable[..., Any]) -> Any:
    """In the safetensors format, each tensor's span starts at the one header of them all."""
    if file.part(span.start, 4).bytes(1) == b"PK\3\4":
        return torch_file.load_from(span)
    start, entries = headers(file, span.start)
    about = entries[name]
    data = file.part(start + about["data_offsets"][0], span.size)
    return data.array(to_numpy(next(x for x, code in DTYPES.items() if code == about["dtype"])))


def _header(file: Span, start: int) -> tuple[int, Any]:
    length = int.from_bytes(file.part(start, 8).bytes(1), "little")
    return start + 8 + length, read_json(file.part(start + 8, length))


def _tensor(folder: Path, name: str, about: dict[str, Any], chunks: _Chunks, kib: int) -> Any:
    dtype, shape = about["properties"].state[0].name.removeprefix("torch."), about["size"]
    if dtype not in (*SUPPORTED, *_INTEGERS):
        return pickles.Inert()
    boxes = {start: own for start, own in chunks.items() if all(own[0])}
    covered = sum(math.prod(sizes) for sizes, _ in boxes.values())
    if covered != math.prod(shape) or covered > 2048 * (kib + 1):  # The least is 4 bits each.
        raise ValueError(f"its shards do not cover {name!r}")
    return stored(folder, shape, to_numpy(dtype), partial(_joined, shape, to_numpy(dtype), boxes))


def _joined(shape: _Shape, dtype: np.dtype, boxes: _Chunks) -> np.ndarray:
    if len(boxes) == 1:
        ((_, opened),) = boxes.values()
        return np.asarray(opened(), dtype).reshape(shape)
    whole = np.zeros(shape, dtype)
    for starts, (sizes, opened) in boxes.items():
        box = tuple(slice(start, start + n) for start, n in zip(starts, sizes, strict=True))
        whole[box] = np.asarray(opened()).reshape(sizes)
    return whole


def _with_lists(node: Any) -> Any:
    """A list's items were saved under their indices. Every dict's keys became strings."""
    if type(node) is not dict:
        return node
    if node and node.keys() == set(range(len(node))):
        return [_with_lists(node[at]) for at in range(len(node))]
    return {key: _with_lists(child) for key, child in node.items()}
