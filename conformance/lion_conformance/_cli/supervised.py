"""A command that runs someone's code, in a process of its own.

That code can end a process with any status, as `os._exit(0)` does. So the exit code comes back in a
file, which is written only once the command has reached it.
"""

import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

_CHILD = """
import pathlib, sys
from lion_conformance._cli import main
pathlib.Path(sys.argv.pop(1)).write_text(str(main(sys.argv[1:])))
"""


def run(argv: Sequence[str]) -> int:
    """Raises ChildProcessError if the process ends before the command does."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Which stops the child too.
    with tempfile.TemporaryDirectory() as folder:
        verdict = Path(folder) / "exit-code"
        status = subprocess.call([sys.executable, "-P", "-c", _CHILD, verdict, *argv])
        if not verdict.exists():
            raise ChildProcessError(
                f"the optimizer's process ended with exit status {status} before any verdict"
            )
        return int(verdict.read_text())
