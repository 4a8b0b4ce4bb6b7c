"""`python -m tools.gpu`, on the clone's packages whether or not any are installed."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_FOLDERS = [str(_ROOT), str(_ROOT / "conformance")]

sys.path[:0] = _FOLDERS
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*_FOLDERS, os.getenv("PYTHONPATH")]))
if missing := [name for name in ("numpy", "ml_dtypes", "safetensors") if not find_spec(name)]:
    print(f"NOT RUN: lion-suite needs {' and '.join(missing)}, which this Python lacks.")
    sys.exit(2)

from .stages import main  # noqa: E402

sys.exit(main())
