"""The folder on disk for generated kernels."""

import os
import uuid
from pathlib import Path

import platformdirs


def source_file(name: str, text: str) -> Path:
    """The cache's Python file of that name, written if it does not hold `text`. May raise OSError.

    `LION_SUITE_CACHE_DIR` overrides the user's cache folder.
    """
    chosen = os.environ.get("LION_SUITE_CACHE_DIR")
    folder = Path(chosen).absolute() if chosen else platformdirs.user_cache_path("lion-suite")
    path = folder / f"{name}.py"
    if not (path.exists() and path.read_bytes() == text.encode()):
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f".{uuid.uuid4().hex}.partial"  # Other processes may be here too.
        partial.write_bytes(text.encode())
        partial.replace(path)
    return path
