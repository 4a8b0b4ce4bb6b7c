"""A file beside the vectors with the SHA-256 of each, as `sha256sum` writes and checks it."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from lion_core._files import formats
from lion_core._files.replacing import write_whole

from ..._common.files import decoded, read_bytes

NAME = "SHA256SUMS"


def write(folder: Path, vectors: Iterable[Path]) -> None:
    lines = [f"{_digest(read_bytes(x, 'vector'))}  {x.name}\n" for x in sorted(vectors)]
    write_whole(folder / NAME, lambda partial: partial.write_bytes("".join(lines).encode()))


def read(folder: Path) -> dict[str, str]:
    """By file name. Empty if the folder has no such file."""
    if not (folder / NAME).is_file():
        return {}
    lines = decoded(read_bytes(folder / NAME, "list of checksums"), "replace").splitlines()
    return {line[66:]: line[:64].lower() for line in lines if line}


def verify(path: Path, sums: dict[str, str]) -> None:
    """Refuse a vector that is too large, or is listed with another checksum."""
    data = read_bytes(path, "vector")
    if pointer := formats.pointer_in(data):
        raise ValueError(f"{path} is {pointer}")
    if sums.get(path.name, digest := _digest(data)) != digest:
        raise ValueError(f"{path} is not the file that {NAME} lists: its checksum differs")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
