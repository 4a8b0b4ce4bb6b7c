"""The Triton kernel's values, in Triton's interpreter or on a GPU. `test_triton` runs this file.

The interpreter checks indexing and logic. It cannot show how a GPU rounds.
"""

import os

import pytest
import torch

import lion_core
import lion_torch
from lion_conformance._harness import vectors
from lion_conformance._harness.modes import MODES
from lion_torch._engine import capture, modes, self_check
from lion_torch._runners import triton
from tests.support.own_rules import OWN_RULES
from tests.torch.support import LAMB, RECIPE, Twin, frozen

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
LION = lion_core.Lion(lr=0.01)

# A failed self-check would fall back on plain operations, and so pass.
pytestmark = pytest.mark.filterwarnings("error:the Triton kernel")


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    monkeypatch.setattr(modes, "TRITON_DEVICES", {DEVICE})
    seen, launch = [], triton.TritonRunner._launch

    def spy(runner, source, *arguments):
        seen.append(source.arguments[0])
        launch(runner, source, *arguments)

    monkeypatch.setattr(triton.TritonRunner, "_launch", spy)
    return seen


def chosen_vectors():
    """By default the core set's short runs, since an interpreted step takes up to a second."""
    everything = os.environ.get("LION_SUITE_ALL_VECTORS") == "1"
    return [v for v in vectors.shipped() if everything or (v.core and v.stream.steps <= 50)]


@pytest.mark.parametrize("vector", chosen_vectors(), ids=lambda vector: vector.name)
def test_vector(vector, launches, monkeypatch):
    monkeypatch.setattr(self_check, "passes", lambda *_: True)
    outcome = MODES["torch/triton"].run(vector, DEVICE, identical=True)
    assert outcome.status == "identical", outcome
    assert "_chunks" in launches


@pytest.mark.parametrize(
    ("rule", "dtype"),
    list(zip(OWN_RULES, ["float16", "bfloat16", "float32", "complex64", "float64"], strict=True)),
    ids=lambda x: x if isinstance(x, str) else x._name,
)
def test_own_rules(rule, dtype, launches):
    twin = Twin(rule, dtype, {"weight": (3, 5), "bias": (4,)}, device=DEVICE, fused=True)
    twin.run()
    twin.scramble_small_slots()
    launches.clear()
    twin.run()
    assert "_chunks" in launches


def test_one_launch_covers_many_tensors(launches):
    shapes = {str(at): (at,) for at in range(140)} | {"large": (3, 3001)}
    twin = Twin(LION, shapes=shapes, device=DEVICE, fused=True)
    twin.run()
    launches.clear()
    twin.run()
    assert launches.count("_chunks") == 1


def test_use_triton_and_strides(launches):
    memory = torch.ones(4, 6, device=DEVICE)
    param = memory[:, ::2].T.requires_grad_()
    param.grad = torch.ones(3, 4, device=DEVICE)
    lion_torch.Lion([param], lr=0.25, use_triton=True).step()
    assert memory.tolist() == [[0.75, 1] * 3] * 4
    assert launches


def test_a_kernel_that_fails_its_check_is_not_used(launches, monkeypatch):
    def wrong(sweep):
        source = triton.pass_source(sweep)
        return source._replace(text=source.text.replace("row + 2)", "row + 2) - 1"))

    monkeypatch.setattr(triton, "_pass_source", wrong)
    monkeypatch.setattr(self_check, "_verdicts", {})
    twin = Twin(LION, device=DEVICE, fused=True)
    with pytest.warns(RuntimeWarning, match="failed its check"):
        twin.run()
    launches.clear()
    twin.run()
    assert not launches


def test_capturable_counts_are_tensors_that_survive_a_load():
    twin = Twin(LAMB, device=DEVICE, fused=True, capturable=True)
    twin.run(2)
    twin.optimizer.load_state_dict(twin.optimizer.state_dict())
    twin.run()
    counts = [state["step"] for state in twin.optimizer.state.values()]
    assert torch.stack([*counts, twin.optimizer.param_groups[0]["updates"]]).tolist() == [3] * 5


def test_replaying_a_steps_launches_takes_further_steps(monkeypatch):
    """What a CUDA graph does: the same launches with the same arguments, and no Python."""
    twin = Twin(
        lion_core.AdamW(schedule=RECIPE["schedule"]), device=DEVICE, fused=True, capturable=True
    )
    twin.run()
    recorded = []
    with monkeypatch.context() as patch:
        for module in (capture, triton):
            patch.setattr(module, "is_capturing", lambda: True)
        for owner, name in [(triton.TritonRunner, "_launch"), (torch, "_foreach_add_")]:
            real = getattr(owner, name)
            patch.setattr(owner, name, lambda *args, real=real: recorded.append((real, args)))
        twin.optimizer.step()
    grads = {name: param.grad for name, param in twin.params.items()}
    for _ in range(3):
        twin.feed()
        for name, grad in grads.items():
            grad.copy_(twin.params[name].grad)
        for function, arguments in recorded:
            function(*arguments)
        twin.check()


@pytest.mark.parametrize(
    ("how", "steps", "message"),
    [
        ({"fused": True}, 1, "capturable=True"),
        ({"foreach": True}, 1, "on the Triton kernel"),
        ({"fused": True, "capturable": True}, 0, "after an ordinary step"),
    ],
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


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_a_cuda_graph_without_waiting_for_the_device():
    twin = Twin(LAMB, device=DEVICE, fused=True, capturable=True)
    twin.run(2)
    twin.feed()
    torch.cuda.set_sync_debug_mode("error")
    try:
        twin.optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    grads = {name: param.grad for name, param in twin.params.items()}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        twin.optimizer.step()
    for _ in range(3):
        twin.feed()
        for name, grad in grads.items():
            grad.copy_(twin.params[name].grad)
        graph.replay()
        twin.check()
