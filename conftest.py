"""`@pytest.mark.sampled`: a few cases of a sweep run by default, and the others are `slow`."""

import math
import zlib
from collections import defaultdict

import pytest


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
