"""Reading the files that a user names, within the limits that docs/reference/formats.md states."""

import json
from pathlib import Path
from typing import Any

from lion_core import Rule
from lion_core._util import strict_json

#: In MiB, by kind of file.
_LIMITS = {
    "rule": 1,
    "list of known failures": 1,
    "list of checksums": 1,
    "list of names": 16,
    "vector": 64,
    "result": 64,
}


def read_bytes(path: Path, kind: str) -> bytes:
    """A pipe has no size to ask for, so this reads up to the limit."""
    limit = _LIMITS[kind] * 2**20
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"{path} is too large for a {kind}: the limit is {_LIMITS[kind]} MiB")
    return data


def decoded(data: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return data.decode(json.detect_encoding(data), errors)


def read_json(path: Path, kind: str) -> Any:
    return strict_json.loads(read_bytes(path, kind), str(path))


def read_rule(path: Path) -> Rule:
    found = read_json(path, "rule")
    try:
        return Rule.from_json(json.dumps(found))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
