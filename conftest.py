"""`@pytest.mark.sampled`: a few cases of a sweep run by default, and the others are `slow`."""

import atexit
import gc
import math
import os
import runpy
import sys
import zlib
from collections import defaultdict
from pathlib import Path

import pytest

STARTUP = Path(__file__).parent / "tests" / "startup"
runpy.run_path(str(STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.getenv("PYTHONPATH")]))
finished = []


def pytest_sessionfinish(session):
    gc.freeze()  # pytest's last collections would take seconds.
    finished.append(session)


@atexit.register  # Handlers run in reverse, so this follows those of the frameworks.
def leave_at_once():
    """Taking three frameworks apart takes up to 15 s. The tests' own processes still do it."""
    if finished:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(finished[-1].exitstatus)


@pytest.hookimpl(tryfirst=True)  # Before `-m` deselects.
def pytest_collection_modifyitems(items):
    sweeps = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("slow"):
            sweeps[item.parent, item.originalname].append(item)
    for cases in sweeps.values():
        for case in left_out(cases, *cases[0].get_closest_marker("sampled").args):
            case.add_marker("slow")


def left_out(cases, most=math.inf):
    """What remains once each value of each parameter is in some case, or `most` cases are taken."""
    rest, seen = sorted(cases, key=lambda case: zlib.crc32(case.name.encode())), set()

    def values(case):
        return [(name, id(value)) for name, value in case.callspec.params.items()]

    while rest and len(cases) - len(rest) < most:
        best = max(rest, key=lambda case: sum(value not in seen for value in values(case)))
        if seen.issuperset(values(best)):
            break
        seen.update(values(best))
        rest.remove(best)
    return rest
