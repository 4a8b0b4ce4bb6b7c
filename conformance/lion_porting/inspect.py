"""A summary of any of our files, made by reading and checking all of it."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from lion_conformance._common.arrays import wide
from lion_conformance._common.files import decoded, read_rule
from lion_conformance._harness import vectors
from lion_conformance._harness.vectors import checksums
from lion_core._define.registry import Unknown
from lion_core._files import container
from lion_core._frontend import check_shape
from lion_core._util.progress import progress

from .snapshot import Snapshot
from .trace import Start, Step, Trace

Fields = dict[str, Any]


def summarise(path: Path) -> Fields:
    """Plain values, but for the `Rule`s under "rules". Raises ValueError for an unsound file."""
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    if path.is_dir():
        return _trace(Trace(path))
    if _is_json(path):
        return _rule(path)
    header = container.File(path).header
    about = {"kind": header["kind"], "format": header["version"], "bytes": path.stat().st_size}
    if header["kind"] == "trace":
        return about | (_start(Start(path)) if header.get("part") == "start" else _step(Step(path)))
    return about | (_snapshot(path) if header["kind"] == "snapshot" else _vector(path))


def _is_json(path: Path) -> bool:
    """A safetensors file may begin with a brace too, but zeros follow within eight bytes."""
    with path.open("rb") as file:
        start = decoded(file.read(64), "replace")
    return path.suffix == ".json" or (start.lstrip().startswith("{") and "\0" not in start[:8])


def _rule(path: Path) -> Fields:
    rule, size = read_rule(path), path.stat().st_size
    return {"kind": "rule", "bytes": size, "rules": [rule], "slots": list(rule._all_slots)}


def _vector(path: Path) -> Fields:
    checksums.verify(path, checksums.read(path.parent))
    try:
        vector = vectors.read(path)
        stream = vector.stream
        if stream.steps not in vector.expected or len(stream.lrs or ()) not in (0, stream.steps):
            raise ValueError(f"its checkpoints or its lrs do not fit its {stream.steps} steps")
        for name, param in stream.params.items():
            check_shape("the gradient", name, stream.grads[name].shape[1:], param.shape)
            expected = vector.expected[stream.steps]["param", name]
            check_shape("the expected value", name, expected.shape, param.shape)
    except Unknown as error:
        raise ValueError(f"{path} cannot be read here: {error}") from None
    except KeyError as error:
        raise ValueError(f"{path} is not a sound vector: {error} is missing") from None
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a sound vector: {error}") from None
    return {
        "name": str(vector.name),
        "catches": str(vector.catches),
        "verified": path.name in checksums.read(path.parent),
        "steps": stream.steps,
        "checkpoints": list(vector.expected),
        "rules": [vector.rule],
        "tensors": _tensors(stream.params),
    }


def _snapshot(path: Path) -> Fields:
    snap = Snapshot.load(path)
    entries = snap._tensors.values()
    return {
        "framework": snap._header.framework,
        "updates": snap._header.count,
        "slots": list(dict.fromkeys(slot for entry in entries for slot in entry.slots)),
        "rules": list(dict.fromkeys(entry.rule for entry in entries)),
        "tensors": _tensors(snap._viewed().weights),
        "untrained": len(snap.untrained),
        "averages": len(snap.averages),
        "loss_scale": snap.loss_scale,
    }


def _start(start: Start) -> Fields:
    about = {"framework": start.framework, "optimizer": start.optimizer, "updates": start.updates}
    return {"kind": "trace start", **about, "tensors": _tensors(start.weights)}


def _step(step: Step) -> Fields:
    weights = dict(step.weights)
    step.check(weights | dict(step.before), dict(step.grads), weights)
    return {"kind": "trace step", "step": step.number, "slots": list(step.slots), **_latest(step)}


def _trace(trace: Trace) -> Fields:
    start = _start(trace.start)
    size, not_finite, latest = trace.start.path.stat().st_size, None, {"tensors": start["tensors"]}
    for _, loaded in zip(progress(trace.numbers, "checking steps"), trace, strict=True):
        size += loaded.step.path.stat().st_size
        loaded.step.forward()
        arrays = chain(loaded.grads.values(), loaded.after.values())
        if not_finite is None and not all(np.isfinite(wide(array)).all() for array in arrays):
            not_finite = loaded.step.number
    numbers = trace.numbers
    if numbers:
        latest = _latest(trace.step(numbers[-1]))
    return {
        "kind": "trace",
        "format": trace.start._header["version"],
        "bytes": size,
        "framework": start["framework"],
        "optimizer": start["optimizer"],
        "steps": len(numbers),
        "first_step": numbers[0] if numbers else None,
        "last_step": numbers[-1] if numbers else None,
        "first_step_not_finite": not_finite,
        **latest,
    }


def _latest(step: Step) -> Fields:
    entries = step.entries.values()
    return {
        "lrs": list(dict.fromkeys(entry.lr for entry in entries if entry.lr is not None)),
        "rules": list(dict.fromkeys(entry.rule for entry in entries if entry.rule)),
        "tensors": _tensors(step.weights),
    }


def _tensors(arrays: Mapping[str, np.ndarray]) -> list[Fields]:
    described = ((name, arrays[name]) for name in arrays)
    return [{"name": n, "shape": list(x.shape), "dtype": x.dtype.name} for n, x in described]
