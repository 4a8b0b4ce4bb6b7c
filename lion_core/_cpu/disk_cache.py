"""Machine code on disk. A cache that is read-only, damaged or shared never breaks a step."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

import platformdirs

_SEAL_BYTES = hashlib.sha256().digest_size


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from the disk if it has run for this key before.

    `LION_SUITE_CACHE_DIR` overrides the user's cache folder.
    """
    folder = os.environ.get("LION_SUITE_CACHE_DIR") or platformdirs.user_cache_dir("lion-suite")
    path = Path(folder, hashlib.sha256(key.encode()).hexdigest()[:32] + ".kernel")
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored == _sealed(key, stored[_SEAL_BYTES:]):
            return stored[_SEAL_BYTES:]
    code = build()
    with contextlib.suppress(OSError):
        _write(path, _sealed(key, code))
    return code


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
