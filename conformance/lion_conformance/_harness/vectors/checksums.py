"""A file beside the vectors with the SHA-256 of each, as `sha256sum` writes and checks it."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from ..._common.files import decoded, read_bytes

NAME = "SHA256SUMS"


def write(folder: Path, vectors: Iterable[Path]) -> None:
    lines = (f"{_digest(path)}  {path.name}\n" for path in sorted(vectors))
    (folder / NAME).write_bytes("".join(lines).encode())


def read(folder: Path) -> dict[str, str]:
    """By file name. Empty if the folder has no such file."""
    if not (folder / NAME).is_file():
        return {}
    lines = decoded(read_bytes(folder / NAME, "list of checksums"), "replace").splitlines()
    return {line[66:]: line[:64].lower() for line in lines if line}


def verify(path: Path, sums: dict[str, str]) -> None:
    """Refuse a vector that is too large, or is listed with another checksum."""
    digest = _digest(path)
    if sums.get(path.name, digest) != digest:
        raise ValueError(f"{path} is damaged: its checksum is not the one in {NAME}")


def _digest(path: Path) -> str:
    return hashlib.sha256(read_bytes(path, "vector")).hexdigest()
