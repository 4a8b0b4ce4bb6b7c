"""The fused kernel's machine code, cache and threads."""

import multiprocessing
import re
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
import torch

import lion_core
import lion_torch
from lion_core._cpu import compiler, loop
from lion_core._program import program_for

from .support import Twin

LION = lion_core.Lion(lr=0.01, weight_decay=0.1)
THREADED = {"x": (400_003,)}


def test_code_is_vectorised_and_has_no_fused_multiply_add():
    run = loop.generate(program_for(LION, "float32").passes[-1])
    kernel = numba.njit(loop.SIGNATURE)(lambda table, scalars, queue: run(table, scalars, queue))
    assert "fmul <16 x float>" in kernel.inspect_llvm(kernel.signatures[0])
    assert not re.search(r"fn?m(add|sub|la|ls)", kernel.inspect_asm(kernel.signatures[0]))


@pytest.fixture
def cold_step(tmp_path, monkeypatch):
    """Takes a step as a new process would, and returns whether that generated any code."""
    monkeypatch.setenv("LION_SUITE_CACHE_DIR", str(tmp_path / "cache"))
    generated = []
    drain_queue = loop._Emitter.drain_queue
    monkeypatch.setattr(loop._Emitter, "drain_queue", lambda x: generated.append(drain_queue(x)))

    def step():
        generated.clear()
        monkeypatch.setattr(compiler, "_kernels", {})
        Twin(LION, fused=True).run()
        return bool(generated)

    return step


def flip_a_bit(data):
    return data[:300] + bytes([data[300] ^ 1]) + data[301:]


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [("*.nbc", flip_a_bit), ("*.nbi", lambda data: data[:9]), ("*.py", lambda _: b"\xff(")],
)
def test_a_damaged_cache_is_mended(cold_step, tmp_path, pattern, damage):
    assert cold_step()
    assert not cold_step()
    (file,) = tmp_path.rglob(pattern)
    file.write_bytes(damaged := damage(file.read_bytes()))
    cold_step()
    assert file.read_bytes() != damaged
    assert not cold_step()


def test_a_cache_that_cannot_be_written_is_done_without(cold_step, tmp_path):
    (tmp_path / "cache").touch()  # Permissions would not stop root.
    assert cold_step()


def in_forks(function, count):
    children = [multiprocessing.get_context("fork").Process(target=function) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
        child.kill()
    return [child.exitcode for child in children]


def test_ranks_may_fill_one_cache_at_once(cold_step):
    assert in_forks(cold_step, 3) == [0, 0, 0]
    cold_step()
    assert not cold_step()


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_threads")
def test_a_fork_after_a_step_can_step():
    twin = Twin(LION, shapes=THREADED, fused=True)
    twin.run()
    assert in_forks(twin.run, 1) == [0]


@pytest.mark.usefixtures("two_threads")
def test_two_threads_with_an_optimizer_each():
    twins = [Twin(rule, shapes=THREADED, fused=True) for rule in (LION, LION._with(lr=0.5))]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda twin: twin.run(5), twins))


@pytest.mark.huge
def test_the_last_of_more_than_2_to_the_31_elements_moves():
    param = torch.ones(2**31 + 5, dtype=torch.bfloat16, requires_grad=True)
    param.grad = torch.ones_like(param)
    for way in ({"fused": True}, {"foreach": False}):
        clip = lion_core.Clip(norm=(2**31 + 5) ** 0.5 / 4)
        lion_torch.SGD([param], lr=1, clip=clip, kahan=False, **way).step()
    assert param[-1] == param.min() == param.max() == 0.5
