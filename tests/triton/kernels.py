"""The Triton kernel's values, in Triton's interpreter or on a GPU. `test_triton` runs this file.

The interpreter checks indexing and logic. It cannot show how a GPU rounds.
"""

import os
from fnmatch import fnmatchcase
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton import __version__
from triton.runtime import interpreter

import lion_core
import lion_torch
from lion_conformance._harness import vectors
from lion_conformance._harness.modes import MODES
from lion_core._backends.triton import CHUNK
from lion_core._frontend import Form, program_for
from lion_engines.torch import capture, modes, self_check
from lion_engines.torch.runners import triton
from lion_torch import optim
from lion_torch._optim import cohort
from tests.support.over_model import PARTS, POOLED, PooledRows
from tests.support.own_rules import WITHOUT_SHAPES, AlongAxes
from tests.torch.devices import watched
from tests.torch.support import LAMB, NADAM, RECIPE, RULES, Twin, check_many_groups, frozen
from tools.gpu import torch_checks

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
EVERYTHING = os.environ.get("LION_SUITE_ALL_VECTORS") == "1"
LION = lion_core.Lion(lr=0.01)
ADAFACTOR = lion_core.Adafactor(weight_decay=0.1, clip=lion_core.Clip(norm=1.0))

# A failed self-check would fall back on plain operations, and so pass.
pytestmark = pytest.mark.filterwarnings("error:the Triton kernel")


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    monkeypatch.setattr(modes, "TRITON_DEVICES", {DEVICE})
    seen, launch = [], triton.launch

    def spy(source, *arguments):
        seen.append(source.arguments[0])
        launch(source, *arguments)

    monkeypatch.setattr(triton, "launch", spy)
    return seen


@pytest.fixture(autouse=True)
def loop_bounds(monkeypatch):
    """Triton 3.6's interpreter calls `int` on an array of one element, which NumPy 2.5 refuses."""
    patch = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda x: x.handle.data.item())

    if __version__.startswith("3.6"):
        monkeypatch.setattr(interpreter, "_patch_lang_tensor", mended)


@pytest.fixture
def unchecked(monkeypatch):
    """Spares the interpreter the self-check, where a test compares the values itself."""
    monkeypatch.setattr(self_check, "passes", lambda *_: True)


def chosen_vectors():
    """By default the core set's short runs, since an interpreted step takes up to a second."""
    found = [v for v in vectors.shipped() if EVERYTHING or (is_usual(v) and v.stream.steps <= 50)]
    has_many_loops = () if EVERYTHING else (lion_core.Adafactor, lion_core.Muon)
    slow = [pytest.mark.slow]
    return [pytest.param(v, marks=slow * isinstance(v.rule, has_many_loops)) for v in found]


def is_usual(vector):
    return vector.core or fnmatchcase(vector.name, "sgd-*16-stochastic-*")


@pytest.mark.parametrize("vector", chosen_vectors(), ids=lambda vector: vector.name)
def test_vector(vector, launches, unchecked):
    outcome = MODES["torch/triton"].run(vector, DEVICE, identical=True)
    assert outcome.status == "identical", outcome
    assert "_tasks" in launches


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("rule", "dtype", "shapes"),
    [
        (ADAFACTOR, "float32", [(70, 136), (9, 33), (600, 8), (1, 5), (0, 3), (5,)]),
        (ADAFACTOR.replace(kahan=False), "bfloat16", [(5, 14, 3, 3), (2, 20, 7), (3, 2, 1, 1)]),
        (ADAFACTOR.replace(momentum=0.9, slot_dtype="int8"), "float64", [(7, 40)]),
        (lion_core.Adafactor(like="optax", min_dim_size_to_factor=4), "float16", [(2, 4, 2, 5, 2)]),
        (lion_core.Muon(ns_steps=1), "float32", [(3, 5), (3, 5), (4, 2, 2)]),
    ],
    ids=["long and short rows", "small matrices", "int8", "five axes", "products"],
)
def test_rules_that_work_along_axes(rule, dtype, shapes, launches, unchecked):
    twin = Twin(rule, dtype, dict(zip("abcdef", shapes, strict=False)), device=DEVICE, fused=True)
    twin.run(2)
    assert "_tasks" in launches


@pytest.mark.parametrize(
    ("rule", "dtype"),
    list(zip(WITHOUT_SHAPES, ["float16", "bfloat16", "complex64", "float64"], strict=True)),
    ids=lambda x: x if isinstance(x, str) else x._name,
)
def test_own_rules(rule, dtype, launches, unchecked):
    twin = Twin(rule, dtype, {"weight": (3, 5), "bias": (4,)}, device=DEVICE, fused=True)
    twin.run()
    twin.scramble_small_slots()
    launches.clear()
    twin.run()
    assert "_tasks" in launches


@pytest.mark.sampled(1)
@pytest.mark.parametrize("rule", [POOLED, PooledRows(), PARTS], ids=["clipped", "rows", "parts"])
def test_totals_over_the_model(rule, launches, unchecked):
    twin = Twin(rule, shapes={"weight": (3, 5), "bias": (4,), "x": (2,)}, device=DEVICE, fused=True)
    twin.run(2)
    assert "_tasks" in launches


@pytest.mark.slow
def test_a_rule_with_totals_passes_the_self_check():
    assert self_check.passes(POOLED, program_for(POOLED, "float32"), torch.device(DEVICE), False)


def test_int8_slots_in_whole_long_and_unaligned_blocks(launches, unchecked):
    sizes = [255, 511, 1536, CHUNK + 255]
    rule = lion_core.SGD(momentum=0.9, slot_dtype="int8")
    twin = Twin(rule, shapes={str(n): (n,) for n in sizes}, device=DEVICE, fused=True)
    unaligned = twin.params["1536"]
    unaligned.data = torch.cat([unaligned.data[:1], unaligned.data])[1:]
    twin.run(2)
    assert launches.count("_tasks") == 2 * 2  # Each step has one for the small tensor.


def test_one_launch_covers_many_tensors_by_default(launches):
    sizes = [0, 1, 255, 256, 257, 1024, 1281, 2 * CHUNK + 1]
    twin = Twin(LION, shapes={str(n): (n,) for n in sizes}, device=DEVICE)
    twin.run()
    launches.clear()
    twin.run()
    assert launches == ["_out", "_tasks"]


@pytest.mark.parametrize("capturable", [False, True])
def test_groups_that_share_a_launch_keep_their_numbers_and_counts(capturable, launches, unchecked):
    check_many_groups(optim.AdamW, device=DEVICE, capturable=capturable)
    assert launches.count("_tasks") == 3 * (1 + 3)


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [
        (LION.replace(caution=True), "bfloat16"),
        (LION.replace(slot_dtype="float16"), "float16"),
        (lion_core.SGD(momentum=0.9, clip=lion_core.Clip(norm=1.0)), "complex128"),
    ],
)
def test_any_operand_may_be_unaligned_and_its_neighbours_stay(rule, dtype, unchecked):
    twin = Twin(rule, dtype, dict.fromkeys("abcd", (300,)), device=DEVICE)
    twin.run()
    twin.feed()
    a, b, c, _ = twin.params.values()
    moved = [a, b.grad, twin.optimizer.state[c][next(iter(rule.slots))]]
    memories = [x.new_full((len(x) + 2,), 7) for x in moved]
    for tensor, memory in zip(moved, memories, strict=True):
        tensor.data = memory[1:-1].copy_(tensor.detach())
    twin.optimizer.step()
    twin.check()
    assert [memory[[0, -1]].tolist() for memory in memories] == [[7, 7]] * 3


def passes_the_check(rule, dtype, shape=(1000,), capturable=False):
    program = program_for(rule, dtype, form=Form(shape))
    return self_check.passes(rule, program, torch.empty(0).to(DEVICE).device, capturable)


def test_the_self_check_passes_with_norms_counts_and_16_bits():
    rule = lion_core.AdamW(clip=RECIPE["clip"])
    assert passes_the_check(rule, "bfloat16", capturable=True)


@pytest.mark.skipif(not EVERYTHING, reason="a sweep")
@pytest.mark.parametrize("dtype", ["float32", "float16", "complex128"])
@pytest.mark.parametrize("rule", [*RULES, *WITHOUT_SHAPES], ids=lambda rule: rule._name)
def test_the_self_check_passes(rule, dtype):
    assert passes_the_check(rule, dtype)


@pytest.mark.parametrize(
    ("rule", "shape"),
    [(lion_core.Adafactor(), (4, 5, 6))]
    + [(rule, (4, 1, 5)) for rule in (ADAFACTOR, lion_core.Muon(), AlongAxes()) if EVERYTHING],
)
def test_the_self_check_passes_along_axes_and_sees_each_tile(rule, shape, monkeypatch):
    assert passes_the_check(rule, "float32", shape)

    def source_of(*arguments):
        source = triton.kernel_source(*arguments)
        return source._replace(text=source.text.replace("tl.arange(0, 16)", "tl.arange(1, 17)"))

    monkeypatch.setattr(triton, "_kernel_source", source_of)
    monkeypatch.setattr(self_check, "_verdicts", {})
    with pytest.warns(RuntimeWarning, match="failed its check"):
        assert not passes_the_check(rule, "float32", shape)


def test_use_triton_and_strides(launches):
    memory = torch.ones(4, 6, device=DEVICE)
    param = memory[:, ::2].T.requires_grad_()
    param.grad = torch.ones(3, 4, device=DEVICE)
    lion_torch.Lion([param], lr=0.25, use_triton=True).step()
    assert memory.tolist() == [[0.75, 1] * 3] * 4
    assert launches


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("range(0, _wide", "range(1024, _wide"),
        ("range(_wide, _size", "range(_wide + 1, _size"),
        ("& 15) == 0", "& 3) == 0"),
        ("1.1754943508222875e-38", "0.0"),
        ("tl.load", "tl.gone"),
    ],
    ids=["wide loop", "narrow loop", "alignment", "subnormals", "compiler"],
)
def test_kernels_that_fail_their_check_give_one_warning(right, wrong, launches, monkeypatch):
    def source_of(*arguments):
        source = triton.kernel_source(*arguments)
        return source._replace(text=source.text.replace(right, wrong))

    monkeypatch.setattr(triton, "_kernel_source", source_of)
    monkeypatch.setattr(self_check, "_verdicts", {})
    twin = Twin(LION.replace(weight_decay=0.1, no_decay=["bias"]), device=DEVICE)
    with pytest.warns(RuntimeWarning, match="failed its check") as warned:
        twin.run()
    assert len(warned) == 1
    launches.clear()
    twin.run()
    assert not launches


def test_capturable_counts_are_tensors_that_survive_a_load(unchecked):
    twin = Twin(LAMB, device=DEVICE, capturable=True)
    twin.run(2)
    twin.optimizer.load_state_dict(twin.optimizer.state_dict())
    twin.run()
    counts = [state["step"] for state in twin.optimizer.state.values()]
    assert torch.stack([*counts, twin.optimizer.param_groups[0]["updates"]]).tolist() == [3] * 5


class Graph(TorchDispatchMode):
    """What a CUDA graph does: it runs nothing at first, and later the same kernels on the same
    memory, with no Python."""

    def __init__(self, step, monkeypatch):
        super().__init__()
        self.calls, launch = [], triton.launch
        with monkeypatch.context() as patch, self:
            patch.setattr(capture, "is_capturing", lambda: True)
            patch.setattr(triton, "launch", lambda *x: self.calls.append(partial(launch, *x)))
            step()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a capture cannot wait"
        call = partial(operator, *args, **kwargs or {})
        if operator._schema.is_mutable:
            self.calls.append(call)
            return args[0] if operator._schema.returns else None
        result = call()
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.calls.append(lambda: result.copy_(call()))
        return result

    @torch.no_grad()
    def replay(self):
        for call in self.calls:
            call()


def feed_in_place(twin, grads, lr=None):
    twin.feed(lr=lr)
    for name, param in twin.params.items():
        param.grad = grads[name].copy_(param.grad)


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has real graphs")
@pytest.mark.parametrize(
    "rule", [LAMB, NADAM, pytest.param(POOLED, marks=pytest.mark.slow)], ids=lambda x: x._name
)
def test_replays_and_ordinary_steps_take_turns(rule, monkeypatch, unchecked):
    twin = Twin(rule, shapes={"weight": (7, 5), "bias": (3,), "other": (2,)}, capturable=True)
    watched(twin.run)  # Under a dispatch mode, as the capture is.
    grads = {name: torch.zeros_like(param) for name, param in twin.params.items()}
    for name, param in twin.params.items():  # As after `zero_grad`, they have moved.
        param.grad = grads[name]
    graph = Graph(twin.optimizer.step, monkeypatch)
    twin.check()
    for ordinary in (True, False):
        feed_in_place(twin, grads)
        graph.replay()
        twin.check()
        if ordinary:  # An edit has it planned anew.
            twin.optimizer.state[twin.params["bias"]]["step"].add_(0)
            twin.run()
    assert [int(state["step"]) for state in twin.optimizer.state.values()] == [4] * 3


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has real graphs")
@pytest.mark.filterwarnings("error:torch.optim")
@pytest.mark.parametrize(
    ("name", "dtype", "arguments"),
    [
        ("SGD", torch.float32, {}),
        ("SGD", torch.bfloat16, {"momentum": 0.9}),
        ("SGD", torch.float32, {"schedule": RECIPE["schedule"]}),
        ("AdamW", torch.float32, {"capturable": True}),
    ],
    ids=["SGD", "stochastic", "scheduled", "AdamW"],
)
def test_a_drop_in_is_captured_as_in_torchs_example(name, dtype, arguments, monkeypatch, unchecked):
    params = [torch.linspace(1, 2, 40, dtype=dtype) for _ in range(2)]
    captured, eager = (getattr(optim, name)([x], lr=0.01, **arguments) for x in params)
    for param in params:
        param.grad = torch.full_like(param, 0.3)
    for _ in range(2):
        watched(captured.step)
    params[0].grad = params[0].grad.clone()
    graph = Graph(captured.step, monkeypatch)
    assert any(call.func.__name__ == "spy" for call in graph.calls if isinstance(call, partial))
    for _ in range(3):
        graph.replay()
    for _ in range(5):
        eager.step()
    assert torch.equal(*params)
    states = [x.state_dict()["state"] for x in (captured, eager)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has real graphs")
def test_a_replay_reads_a_tensor_lr(monkeypatch, unchecked):
    monkeypatch.setattr(cohort, "is_device_scalar", torch.is_tensor)
    twin = Twin(LION, capturable=True)
    watched(twin.run)
    lr = twin.optimizer.param_groups[0]["lr"] = torch.tensor(0.5)
    grads = {name: param.grad for name, param in twin.params.items()}
    graph = Graph(twin.optimizer.step, monkeypatch)
    feed_in_place(twin, grads, lr.fill_(0.125).item())
    graph.replay()
    twin.check()


@pytest.mark.parametrize(
    ("how", "steps", "message"),
    [({}, 1, "capturable=True"), ({"capturable": True}, 0, "after an ordinary step")],
)
def test_a_capture_that_would_freeze_the_counts_is_refused(how, steps, message, monkeypatch):
    twin = Twin(LION, device=DEVICE, **how)
    twin.run(steps)
    twin.feed()
    before = frozen(twin.optimizer)
    monkeypatch.setattr(capture, "is_capturing", lambda: True)
    with pytest.raises(RuntimeError, match=message):
        twin.optimizer.step()
    assert frozen(twin.optimizer) == before


@pytest.mark.parametrize("capturing", [False, True])
def test_the_function_takes_triton_but_within_a_capture(capturing, launches, monkeypatch):
    monkeypatch.setattr(capture, "is_capturing", lambda: capturing)
    p, g, m = torch.ones(3, 2, device=DEVICE)
    lion_torch.lion([p], [g], [m], beta1=0.9, beta2=0.99, lr=0.25, weight_decay=0.0)
    assert (p.tolist(), bool(launches)) == ([0.75, 0.75], not capturing)


#: Those that take the kernel. Plain operations read a CPU's scalars, which the imitation refuses.
GRAPH_CHECKS = list(torch_checks.CHECKS)[:3]


@pytest.mark.skipif(DEVICE != "cpu", reason="`python -m tools.gpu` captures real graphs")
@pytest.mark.parametrize("name", GRAPH_CHECKS if EVERYTHING else GRAPH_CHECKS[1:])
def test_the_graph_checks_of_the_gpu_command_pass_and_can_fail(name, monkeypatch, unchecked):
    def captured(step):
        return Graph(step, monkeypatch)

    check = partial(torch_checks.CHECKS[name].function, DEVICE)
    monkeypatch.setattr(torch_checks, "_SMALL", ((7, 5),))
    monkeypatch.setattr(torch_checks, "captured", captured)
    watched(check)
    monkeypatch.setattr(Graph, "replay", lambda _: None)
    with pytest.raises(AssertionError, match="not equal"):
        watched(check)
