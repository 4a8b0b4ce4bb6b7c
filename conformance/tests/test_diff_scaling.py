"""`diff` reads each tensor a fixed number of times, however many there are of its shape."""

import numpy as np
import pytest

from conformance.tests.traces import cli, run
from lion_core import SGD
from lion_porting.diff import pairing
from lion_porting.mapping import Link


def renamed(change):
    return lambda arrays: {f"x{7 * int(n[1:]) + 3}y": change(x) for n, x in arrays.items()}


def some_gradients_are_off(step, grads, state):
    for name in list(grads)[::2] if step > 1 else ():
        grads[name] *= np.float32(1.1)


@pytest.mark.parametrize(
    ("b", "verdict", "paired"),
    [
        ({"view": renamed(lambda x: x.T * np.float32(1.001))}, "weights", True),
        ({"view": renamed(lambda x: x + np.float32(1))}, "weights", False),
        ({"alter": some_gradients_are_off}, "gradients", True),
    ],
    ids=["near", "strangers", "gradients"],
)
def test_the_work_is_linear(tmp_path, capsys, monkeypatch, b, verdict, paired):
    calls = []
    for owner, name in ((pairing, "gap"), (Link, "apply")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x, real=real: calls.append(1) or real(*x))

    def work(count):
        calls.clear()
        both = {"rule": SGD(1e-4), "steps": 4, "shapes": {f"w{n}": (3, 4) for n in range(count)}}
        folders = run(tmp_path / f"a{count}", **both), run(tmp_path / f"b{count}", **both, **b)
        report = cli(capsys, "diff", *folders, "--json")[1]
        assert (report["verdict"], len(report["pairs"])) == (verdict, count * paired)
        return len(calls)

    assert work(80) <= 4.4 * work(20)
