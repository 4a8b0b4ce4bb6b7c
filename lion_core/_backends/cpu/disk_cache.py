"""Machine code on disk. A cache that is read-only, damaged or shared never breaks a step."""

import contextlib
import hashlib
import os
import re
import time
import uuid
from collections.abc import Callable
from pathlib import Path

_SEAL_BYTES = hashlib.sha256().digest_size
_MAX_BYTES = 32 * 2**20
_PRUNE_BYTES = 2**19  # To list a full cache takes longer than to compile most kernels.
_ABANDONED_SECONDS = 600  # A partial file of this age has lost its writer.
_OUR_FILE = re.compile(r"[0-9a-f]{32}\.kernel|\.[0-9a-f]{32}\.partial")

_written: dict[Path, int] = {}  # Bytes since this process last pruned each folder.


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from the disk if it has run for this key before.

    `LION_SUITE_CACHE_DIR` overrides the user's cache folder.
    """
    try:
        folder = os.environ.get("LION_SUITE_CACHE_DIR") or _users_folder()
        path = Path(folder).expanduser() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"
    except (RuntimeError, ImportError):  # No home directory, or a clone without platformdirs.
        return build()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored == _sealed(key, stored[_SEAL_BYTES:]):
            with contextlib.suppress(OSError):
                os.utime(path)  # Pruning goes by the last use.
            return stored[_SEAL_BYTES:]
    code = build()
    with contextlib.suppress(OSError):
        _write(path, _sealed(key, code))
    _written[path.parent] = _written.get(path.parent, _PRUNE_BYTES) + len(code)
    if _written[path.parent] >= _PRUNE_BYTES:
        _written[path.parent] = 0
        with contextlib.suppress(OSError):
            _prune(path.parent)
    return code


def _users_folder() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("lion-suite")


def _sealed(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest() + code


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")  # Other processes may be here too.
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _prune(folder: Path) -> None:
    """Remove abandoned writes, and the least recently used kernels beyond `_MAX_BYTES`."""
    files = {}
    for name in filter(_OUR_FILE.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError):  # Another process may be pruning too.
            files[folder / name] = (folder / name).stat()
    size, long_ago = 0, time.time() - _ABANDONED_SECONDS
    for path, about in sorted(files.items(), key=lambda item: -item[1].st_mtime):
        abandoned = path.suffix == ".partial" and about.st_mtime < long_ago
        size += 0 if abandoned else about.st_size
        if abandoned or size > _MAX_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
