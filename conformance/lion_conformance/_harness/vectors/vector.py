"""Golden vectors: a stream, a rule, and the reference's values along the way."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lion_core import Rule
from lion_core._files import container
from lion_core._frontend import as_reals

from ..._common.arrays import Values
from ..._common.drivers.reference import Reference
from . import checksums
from .streams import Stream

FOLDER = Path(__file__).parents[2] / "vectors"
SUFFIX = ".safetensors"


@dataclass(frozen=True, eq=False)
class Vector:
    """One run with its right results.

    Attributes:
        catches: The bug that this vector exposes.
        core: Whether `lion-suite check` runs it without `--full`.
        expected: The parameters and slots after some of the steps, by step number.
    """

    name: str
    catches: str
    core: bool
    rule: Rule
    stream: Stream
    expected: Mapping[int, Values]


def reference_values(rule: Rule, stream: Stream, steps: Collection[int]) -> dict[int, Values]:
    """What the NumPy reference holds after each of `steps`."""
    driver, values = Reference(rule, stream.params), {}
    for step, grads, lr in stream:
        driver.step(grads, lr)
        if step in steps:
            values[step] = driver.values()
    return values


def shipped() -> list[Vector]:
    """By the list of checksums, so that a vector that is lost or damaged is an error."""
    if not (sums := checksums.read(FOLDER)):
        raise OSError(f"{FOLDER / checksums.NAME} is missing or empty: reinstall lion-suite")
    paths = sorted({*FOLDER.glob(f"[!.]*{SUFFIX}"), *(FOLDER / name for name in sums)})
    for path in paths:
        if path.name not in sums:
            raise ValueError(f"{path} is not listed in {checksums.NAME}")
    return [read(path, sums) for path in paths]


def load(name: str) -> Vector:
    return read(FOLDER / f"{name}{SUFFIX}")


def read(path: Path, sums: dict[str, str] | None = None) -> Vector:
    checksums.verify(path, sums or checksums.read(path.parent))
    file = container.File(path, "vector")
    header = file.header
    stream = Stream(
        params={tensor: file[f"param/{tensor}"] for tensor in header["tensors"]},
        grads={tensor: file[f"grad/{tensor}"] for tensor in header["tensors"]},
        steps=header["steps"],
        lrs=tuple(file["lr"].tolist()) if "lr" in file else None,
    )
    stacked = {
        (part, tensor): file[key]
        for part in ("param", *header["slots"])
        for tensor in header["tensors"]
        if (key := f"expected/{part}/{tensor}") in file
    }
    expected = {
        step: {place: rows[at, ...] for place, rows in stacked.items()}
        for at, step in enumerate(header["checkpoints"])
    }
    rule = Rule._from_dict(header["rule"])
    return Vector(header["name"], header["catches"], header["core"], rule, stream, expected)


def save(vector: Vector, folder: Path, expected: bool = True) -> Path:
    parts = dict.fromkeys(part for part, _ in vector.expected[vector.stream.steps])
    header = {
        "name": vector.name,
        "catches": vector.catches,
        "core": vector.core,
        "rule": vector.rule._to_saved(),
        "tensors": list(vector.stream.params),
        "slots": [part for part in parts if part != "param"],
        "steps": vector.stream.steps,
        "checkpoints": list(vector.expected),
    }
    tensors = {
        key: _with_canonical_nan(tensor)
        for key, tensor in _tensors(vector)
        if expected or not key.startswith("expected/")
    }
    container.write(path := folder / f"{vector.name}{SUFFIX}", "vector", header, tensors)
    return path


def _tensors(vector: Vector) -> Iterator[tuple[str, np.ndarray]]:
    stream = vector.stream
    for name, param in stream.params.items():
        yield f"param/{name}", param
        yield f"grad/{name}", stream.grads[name]
    if stream.lrs is not None:
        yield "lr", np.array(stream.lrs, np.float64)
    for part, name in vector.expected[stream.steps]:
        rows = [values[part, name] for values in vector.expected.values()]
        yield f"expected/{part}/{name}", np.stack(rows)


def _with_canonical_nan(tensor: np.ndarray) -> np.ndarray:
    """Processors differ in the sign and payload of the NaN that they produce."""
    tensor = np.array(tensor, order="C")
    reals = as_reals(tensor)
    if (missing := np.isnan(reals.astype(np.float64))).any():
        reals[missing] = np.nan
    return tensor
