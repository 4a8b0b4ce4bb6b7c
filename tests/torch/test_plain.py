"""Plain operations: what they would ask of an accelerator, and the values where they save work."""

import math
import re
from importlib.resources import files

import numpy as np
import pytest
import torch

import lion_core
from benchmarks.shapes import gpt2
from lion_core._backend import NUMPY, Function
from lion_core._ir.graph import Level
from lion_core._ir.value import sqrt, symbol, where
from lion_engines.torch.runners import ops, plain
from lion_engines.torch.runners.simplify import simplified
from tests.support.own_rules import OWN_RULES

from .devices import warm_optimizer, watched
from .support import LAMB, NADAM, RECIPE, RULES, Twin, arrays, rule_name

SHAPES = [(6, 5), (7,), (30,), (), (0, 3)]
LION, ADAMW = lion_core.Lion(weight_decay=0.1), lion_core.AdamW(weight_decay=0.1)
CLIPPED = ADAMW.replace(clip=RECIPE["clip"])
CASES = [
    (LAMB.replace(no_decay=None), torch.bfloat16),
    (NADAM.replace(no_decay=None), torch.float16),
    (LION.replace(caution=True, clip=lion_core.Clip(value=1.0)), torch.float32),
]
SWEEP = [
    pytest.param(rule.replace(no_decay=None), torch.float32, marks=pytest.mark.slow)
    for rule in (*RULES, *OWN_RULES)
]


@pytest.mark.parametrize(("rule", "dtype"), CASES + SWEEP, ids=rule_name)
def test_a_step_never_scatters_copies_from_the_host_or_waits(rule, dtype):
    shapes = [(6, 5), (3, 10), (7, 2)] if rule in OWN_RULES else SHAPES
    assert not watched(warm_optimizer(rule, shapes, dtype).step).faults


@pytest.mark.parametrize(
    "rule",
    [lion_core.Prodigy(), lion_core.ScheduleFreeAdamW(), lion_core.AdEMAMix()],
    ids=rule_name,
)
def test_nor_does_one_with_shared_slots_or_sums_over_the_model(rule):
    assert not watched(warm_optimizer(rule, SHAPES).step).faults


@pytest.mark.parametrize("rule", [lion_core.Muon(), lion_core.Adafactor()], ids=rule_name)
def test_nor_does_a_rule_that_works_along_axes(rule):
    assert not watched(warm_optimizer(rule, [(6, 5)]).step).faults


@pytest.mark.parametrize("mode", [{"foreach": False}, {"capturable": True}], ids=str)
def test_nor_does_it_read_an_lr_or_a_count_that_is_on_the_device(mode):
    optimizer = warm_optimizer(LION.replace(schedule=RECIPE["schedule"]), SHAPES, **mode)
    optimizer.param_groups[0] |= {"lr": torch.empty(1, device="meta"), "betas": (0.5, 0.5)}
    assert not watched(optimizer.step).faults


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x / 3,
        lambda x: x / torch.tensor(3.0),
        lambda x: torch.where(x > 0, x, torch.tensor(3.0)),
        lambda x: torch.ones(2).to(x.device),
        lambda x: x.scatter_add(0, x.long(), x),
    ],
)
def test_the_watch_sees_mistakes(mistake):
    assert watched(lambda: mistake(torch.empty(2, device="meta"))).faults


@pytest.mark.parametrize(
    ("rule", "operations", "moved"),
    [
        (LION, 105, 226),
        pytest.param(ADAMW, 132, 287, marks=pytest.mark.slow),
        pytest.param(CLIPPED, 269, 431, marks=pytest.mark.slow),
        pytest.param(lion_core.Lamb(weight_decay=0.1), 527, 780, marks=pytest.mark.slow),
    ],
    ids=["Lion", "AdamW", "clipped", "Lamb"],
)
def test_operations_and_bytes_for_each_parameter_of_gpt2(rule, operations, moved):
    watch, size = watched(warm_optimizer(rule, gpt2()).step), sum(map(math.prod, gpt2()))
    assert len(watch.calls) <= operations
    assert round(sum(call.bytes for call in watch.calls) / size) <= moved
    assert watch.peak < 2**30


def test_more_tensors_of_the_same_sizes_take_no_more_operations():
    rule = lion_core.SGD(clip=lion_core.Clip(norm=1.0))
    few, many = (watched(warm_optimizer(rule, [(5,), (7,)] * n).step) for n in (1, 20))
    assert len(few.calls) == len(many.calls)


@pytest.mark.parametrize(("rule", "dtype"), CASES[:2], ids=rule_name)
def test_mps_has_every_operation(rule, dtype, monkeypatch):
    """By torch's own table. Before 2.8 it had no `hardshrink`, and it never has float64."""
    monkeypatch.setattr(ops, "_lacks_hardshrink", lambda x: x.is_meta)
    calls = watched(warm_optimizer(rule, SHAPES, dtype).step).calls
    table = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text()
    entries = {entry.partition("(")[0]: entry for entry in table.split("\n- func: ")}
    for name in {call.operator.name().removeprefix("aten::") for call in calls}:
        delegate = re.search(r"structured_delegate: (\S+)", entries[name])
        entry = entries[delegate[1] if delegate else name]
        assert re.search(r"\bMPS\b|Composite", entry) or "dispatch:" not in entry, name
    assert "hardshrink" not in {call.name for call in calls}
    assert torch.float64 not in {x[1] for call in calls for x in call.inputs + call.outputs}


def test_values_without_hardshrink(monkeypatch):
    monkeypatch.setattr(ops, "_lacks_hardshrink", lambda x: True)
    twin = Twin(LAMB, foreach=True)
    twin.feed({name: np.asarray(g * np.float32(3e-37)) for name, g in arrays(1).items()})
    twin.optimizer.step()
    twin.run()


@pytest.mark.parametrize("rule", [LAMB, LION.replace(caution=True)], ids=rule_name)
def test_totals_of_equal_unequal_and_split_tensors_in_one_row(rule, monkeypatch):
    monkeypatch.setattr(plain, "_CPU_CHUNK", 64)
    sizes = {"a": 5, "b": 150, "bias": 3, "c": 5, "d": 0, "e": 22, "f": 5, "g": 64, "h": 1}
    Twin(rule, shapes={name: (n,) for name, n in sizes.items()}, foreach=True).run(3)


def test_a_formula_without_its_needless_flushes_gives_the_same_bits():
    tiny, random = float(np.finfo("float32").tiny), np.random.default_rng(0)
    near = [0, tiny / 2, tiny * (1 - 2**-23), tiny, tiny * (1 + 2**-23), 2 * tiny, tiny**0.5, 0.7]
    x = np.float32([*near, *(-n for n in near), 3e38, np.inf, np.nan])
    rows = dict(zip("xy", (grid.ravel() for grid in np.meshgrid(x, x)), strict=True))
    numbers = np.float32([0, tiny, 1e-8, 0.5, 1, 1 + 2**-23, 4, -1, -4, np.inf, np.nan])
    a, b = (symbol(name, "float32", Level.STEP) for name in "ab")
    flag = symbol("flag", "bool", Level.STEP)
    steps = [
        *(lambda x, y, c=c: c * x for c in (a, b, 1 + 1e-9)),
        *(lambda x, y: x * x, lambda x, y: x * y, lambda x, y: x + y, lambda x, y: x / y),
        *(lambda x, y: -x, lambda x, y: sqrt(x), lambda x, y: sqrt(x) + a, lambda x, y: x + b),
        *(lambda x, y: x.raw("multiply", a), lambda x, y: where(flag, x, y)),
    ]
    dropped = 0
    for _ in range(600):
        values = [symbol(name, "float32", Level.ELEMENT).flushed() for name in rows]
        for step in random.choice(steps, 4):
            values.append(step(values[-1], values[random.integers(len(values))]))
        function = Function.cut({"last": values[-1].node, "any": random.choice(values).node})
        known = dict(zip("ab", random.choice(numbers, 2), strict=True), flag=random.random() < 0.5)
        shorter = simplified(function, known)
        dropped += len(function.code) - len(shorter.code)
        found, wanted = (NUMPY.call(f, rows | known) for f in (shorter, function))
        assert [x.tobytes() for x in found.values()] == [x.tobytes() for x in wanted.values()]
    assert dropped > 300
