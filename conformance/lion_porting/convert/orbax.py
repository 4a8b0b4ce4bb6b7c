"""An orbax checkpoint, read through tensorstore. It names each array by its path in the tree."""

import itertools
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lion_core._util.lists import listed

from ..snapshot import Run
from . import optax_run
from .files import Span, check_fetched, read_json, stored
from .given import Given
from .optax_tree import Keys, Saved

_STEP = re.compile(r"((checkpoint|ckpt|step|epoch)_?)?\d+")
_ARRAYS = ("jax.Array", "np.ndarray", "scalar")


def items_in(path: Path) -> list[Path]:
    """The folders that hold a tree: this one, or the items of one step."""
    own = (path / "_METADATA").exists()
    return [path] if own else sorted(each.parent for each in path.glob("*/_METADATA"))


def read(path: Path, given: Given) -> Run:
    items = items_in(path)
    if "orbax-checkpoint-tmp" in path.name or any("orbax-checkpoint-tmp" in x.name for x in items):
        raise ValueError("orbax did not finish saving it")
    if steps := [item.name for item in items if item != path and _STEP.fullmatch(item.name)]:
        raise ValueError(f"name the folder of one step, of {listed(steps)}")
    check_fetched(path)
    saved = Saved({}, [], set(), {})
    for item in items:
        _add(saved, item, (item.name,) * (len(items) > 1))
    return optax_run.read(saved, given)


def _add(saved: Saved, folder: Path, prefix: Keys) -> None:
    metadata = read_json(Span.of(folder / "_METADATA"))
    entries = {
        tuple(str(x["key"]) for x in entry["key_metadata"]): entry["value_metadata"]
        for entry in metadata["tree_metadata"].values()
    }
    children = Counter(key[:-1] for key in {k[:n] for k in entries for n in range(1, len(k) + 1)})
    open_array = _opener(folder, metadata)
    for keys, about in entries.items():
        is_boxed = keys[-1] == "value" and len(keys) > 1 and children[keys[:-1]] == 1
        own = (*prefix, *keys[: len(keys) - is_boxed])
        if about["value_type"] not in _ARRAYS:
            saved.empty.append(own)
            continue
        if about["skip_deserialize"]:
            raise ValueError(
                f"an old orbax put {'/'.join(keys)} into a MessagePack file, which is not read: "
                "restore the checkpoint, and save it again"
            )
        array = open_array(keys)
        saved.arrays[own] = stored(
            folder, array.shape, array.dtype.numpy_dtype, partial(_read, array)
        )
        saved.shards[own] = tuple(about.get("write_shape") or array.shape)
        if is_boxed:
            saved.boxed.add(own)


def _opener(folder: Path, metadata: dict[str, Any]) -> Any:
    try:
        import tensorstore
    except ModuleNotFoundError:
        raise ModuleNotFoundError("orbax checkpoints need tensorstore: pip install it") from None
    base = {"driver": "file", "path": f"{folder.resolve()}/"}
    store: Any = {"driver": "ocdbt", "base": base} if (folder / "manifest.ocdbt").exists() else base
    # Each thread would keep the memory of its last chunks.
    one = tensorstore.Context({f"{x}_concurrency": {"limit": 1} for x in ("data_copy", "file_io")})
    shared = tensorstore.KvStore.open(store, context=one).result()
    spec: dict[str, Any] = {"driver": "zarr3" if metadata.get("use_zarr3") else "zarr"}
    if metadata.get("store_array_data_equal_to_fill_value"):
        spec["fill_missing_data_reads"] = False  # A lost chunk would read as zeros.

    def open_array(keys: Keys) -> Any:
        kvstore = shared / f"{'.'.join(keys)}/"
        try:
            return tensorstore.open(spec, kvstore=kvstore, read=True, context=one).result()
        except ValueError as error:
            cause = str(error)[:200]
            raise ValueError(f"tensorstore cannot open {'/'.join(keys)}: {cause}") from None

    return open_array


def _read(array: Any) -> np.ndarray:
    """One chunk at a time. tensorstore decodes it whole and then copies it, so it counts twice."""
    chunk = tuple(array.chunk_layout.read_chunk.shape or ())
    if not array.ndim or chunk == array.shape:
        return array.read().result()
    whole = np.empty(array.shape, array.dtype.numpy_dtype)
    edges = [range(0, n, step) for n, step in zip(whole.shape, chunk, strict=True)]
    for corner in itertools.product(*edges):
        box = tuple(map(slice, corner, np.minimum(np.add(corner, chunk), whole.shape).tolist()))
        whole[box] = array[box].read().result()
    return whole
