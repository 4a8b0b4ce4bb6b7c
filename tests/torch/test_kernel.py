"""The fused kernel's machine code, cache and threads."""

import copy
import ctypes
import itertools
import multiprocessing
import os
import platform
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lion_core
import lion_torch
from lion_core import extend as ex
from lion_core._backends.cpu import building, compiler, disk_cache, loop, threads, x86
from lion_core._compile.kernel import KNOWN
from lion_core._compile.program import Target
from lion_core._compile.tracing import program_for

from .support import MODES, Twin, arrays

LION = lion_core.Lion(lr=0.01, weight_decay=0.1)
THREADED = {"x": (400_003,)}


def test_code_is_vectorised_and_has_no_fused_multiply_add():
    machine = compiler.target_machine()
    text = compiler.source(
        loop.emit, program_for(LION, "float32").schedule(Target()).loops[0].kernel
    )
    module = compiler.optimised(text, machine)
    assert "fmul <16 x float>" in str(module)
    assert not re.search(r"fn?m(add|sub|la|ls)", machine.emit_assembly(module))


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [
        (lion_core.Lion(0.01, (0.5, 0.5)), "float32"),
        (lion_core.Lion(0.01, (0.5, 0.5)), "float64"),
        (lion_core.Lion(0.01, (0.5, 0.5), caution=True), "bfloat16"),
        (lion_core.Lamb(0.01, (0.5, 0.5)), "float32"),
    ],
)
@pytest.mark.usefixtures("two_threads")
def test_one_product_that_is_the_smallest_normal_number_is_zero_wherever_it_lies(rule, dtype):
    """On x86, the block that holds it is taken back and run again."""
    places = [0, 511, 512, 1500, 2047 + 16, 2**16 + 600]
    shapes = {str(at): (at // 16 * 16 + 16 + at % 7 * 100,) for at in places}
    shapes |= {"33": (35,), "200000": (200_003,)}  # In the tail, and enough for two threads.
    twin = Twin(rule, dtype, shapes, fused=True)
    tiny = np.finfo("float64" if dtype == "float64" else "float32").tiny
    for step, size in enumerate([4 * tiny, 0], 1):
        grads = arrays(step, dtype, shapes)
        for name, grad in grads.items():
            grad[int(name)] = size
        twin.feed(grads)
        twin.optimizer.step()
        twin.check()


@pytest.fixture
def measured_again(monkeypatch, own_kernels):
    """The length of each task that runs although the loop before it has guessed its sums."""
    seen, row = [], loop._Row.run
    note = ctypes.CFUNCTYPE(None, ctypes.c_int64)(seen.append)

    def noted(build, *arguments):
        building.call(build, building.INDEX(ctypes.cast(note, ctypes.c_void_p).value), *arguments)

    def watched(self, length):
        if KNOWN in self._kernel.setup.outputs:
            noted(self._build, length)
        row(self, length)

    monkeypatch.setattr(loop._Row, "run", watched)
    return seen


@pytest.mark.parametrize(
    ("rule", "again"),
    [
        (lion_core.Lamb(eps=100), [7000]),
        (lion_core.SGD(1e-3, clip=lion_core.Clip(norm=0.1)), [7000]),
        (lion_core.SGD(1e-3, clip=lion_core.Clip(global_norm=0.1)), [40, 7000, 3]),
    ],
)
def test_a_norm_takes_a_second_pass_only_where_its_scale_has_changed(rule, again, measured_again):
    shapes = {"a": (40,), "b": (7000,), "c": (3,)}
    twin, grads = Twin(rule.replace(lr=1e-6), shapes=shapes, fused=True), arrays(1, shapes=shapes)
    for grad, expected in [(1, [40, 7000, 3]), (1, []), (-64, again)]:
        measured_again.clear()
        twin.feed({**grads, "b": grad * grads["b"]})
        twin.optimizer.step()
        twin.check()
        assert measured_again == expected


def test_a_sum_keeps_its_scale_over_several_powers_of_two(measured_again):
    class Centred(ex.Rule, name="tests.Centred"):
        def update(self, p, g, s):
            return -self.lr * (g - ex.sum(g, over="model"))

    twin = Twin(Centred(), shapes={"a": (40,)}, fused=True)
    for top, expected in [(2, [40]), (500, []), (3, []), (512, [40])]:
        measured_again.clear()
        twin.feed({"a": np.linspace(-1, top, 40, dtype="float32")})
        twin.optimizer.step()
        twin.check()
        assert measured_again == expected


def test_guesses_outlast_a_new_plan(measured_again):
    twin, grads = Twin(lion_core.Lamb(1e-6, eps=100), fused=True), arrays(1)
    for _ in range(2):
        twin.feed(grads)
        twin.params["bias"].grad = twin.params["bias"].grad.to_sparse()  # Planned on every step.
        twin.optimizer.step()
    twin.check()
    assert sorted(measured_again) == [1, 35, 37]  # The first step.


@pytest.fixture
def own_kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("LION_SUITE_CACHE_DIR", str(tmp_path / "cache"))
    compiler.compiled.cache_clear()
    yield
    compiler.compiled.cache_clear()


@pytest.mark.usefixtures("own_kernels")
@pytest.mark.parametrize("rule", [lion_core.Lamb(weight_decay=0.1), LION.replace(caution=True)])
@pytest.mark.parametrize("without", ["flushing", "avx"])
def test_plainer_processors_reach_the_same_values(rule, without, monkeypatch):
    triple = compiler._host()[0]
    if without == "flushing":
        monkeypatch.setattr(x86, "is_usable", lambda: False)
    elif x86.is_usable():
        monkeypatch.setattr(compiler, "_host", lambda: (triple, "x86-64", ""))
    twin = Twin(rule, fused=True)
    twin.feed({name: np.asarray(x * np.float32(2.0**-122)) for name, x in arrays(1).items()})
    twin.optimizer.step()
    twin.run(2)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86")
@pytest.mark.parametrize("ignored", ["_UNDERFLOW", "_FLUSH_RESULTS_AND_INPUTS"])
@pytest.mark.usefixtures("own_kernels")
def test_flushing_is_left_to_the_processor_only_if_that_works(ignored, monkeypatch):
    assert x86.is_usable.__wrapped__()
    monkeypatch.setattr(x86, ignored, 0)
    compiler.compiled.cache_clear()
    assert not x86.is_usable.__wrapped__()


def test_a_step_leaves_the_subnormals_of_other_code_alone():
    Twin(LION, fused=True).run()
    assert np.finfo("float32").tiny / np.float32(4) * np.float32(4) > 0


@pytest.fixture
def cold_step(own_kernels, monkeypatch):
    """Takes a step as a new process would, and returns whether that compiled any code."""
    generated, generate = [], compiler.optimised
    monkeypatch.setattr(compiler, "optimised", lambda *x: generated.append(x) or generate(*x))

    def step():
        generated.clear()
        compiler.compiled.cache_clear()
        Twin(LION, fused=True).run()
        return bool(generated)

    return step


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: data[:300] + bytes([data[300] ^ 1]) + data[301:],
        lambda data, other: data[:-9],
        lambda data, other: b"",
        lambda data, other: other,
    ],
    ids=["a flipped bit", "cut short", "empty", "another kernel"],
)
def test_a_damaged_cache_is_mended(cold_step, tmp_path, damage):
    assert cold_step()
    assert not cold_step()
    file, other = sorted(tmp_path.rglob("*.kernel"), key=lambda path: -path.stat().st_size)[:2]
    file.write_bytes(damage(file.read_bytes(), other.read_bytes()))
    assert cold_step()
    assert not cold_step()


def test_a_cache_that_cannot_be_written_is_done_without(cold_step, tmp_path):
    (tmp_path / "cache").touch()  # Permissions would not stop root.
    assert cold_step()


def test_the_cache_keeps_the_kernels_used_last_and_only_removes_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("LION_SUITE_CACHE_DIR", str(tmp_path))
    others = {tmp_path / name for name in ("notes.kernel", "notes.partial", f".{'a' * 32}.partial")}
    for path in (*others, tmp_path / f".{'b' * 32}.partial"):
        path.touch()
    built = []

    def use(key):
        for path in set(tmp_path.iterdir()) - {tmp_path / f".{'a' * 32}.partial"}:  # Being written.
            os.utime(path, (0, path.stat().st_mtime - 3600))
        disk_cache.cached(key, lambda: built.append(key) or bytes(12 * 2**20))

    for key in "abacab":  # Two of them fit.
        use(key)
    assert built == list("abcb")
    assert others <= set(tmp_path.iterdir())
    assert len(set(tmp_path.iterdir()) - others) == 2


def test_the_cache_is_not_listed_for_each_new_kernel(monkeypatch, tmp_path):
    monkeypatch.setenv("LION_SUITE_CACHE_DIR", str(tmp_path))
    listed = []
    monkeypatch.setattr(disk_cache, "_prune", listed.append)
    for key in range(100):
        disk_cache.cached(str(key), lambda: bytes(8 * 2**10))
    assert listed == [tmp_path] * 2


def test_the_caches_path_may_start_at_home(cold_step, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("LION_SUITE_CACHE_DIR", "~/kernels")
    monkeypatch.chdir(tmp_path)
    cold_step()
    assert {path.parent for path in tmp_path.rglob("*.kernel")} == {tmp_path / "home/kernels"}


def test_without_a_home_no_cache_is_kept(cold_step, monkeypatch, tmp_path):
    for name in ("HOME", "XDG_CACHE_HOME", "LION_SUITE_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert cold_step()
    assert not list(tmp_path.rglob("*.kernel"))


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


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the threads are our own")
@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("count", [2, 5])
def test_the_threads_are_torchs_even_if_it_has_more_than_are_of_use(count, monkeypatch):
    monkeypatch.setattr(threads, "_pool", None)
    torch.set_num_threads(count)
    Twin(lion_core.Lamb(), shapes=THREADED, fused=True).run(2)


@pytest.mark.usefixtures("two_threads")
def test_without_torchs_threads_ours_run(monkeypatch):
    monkeypatch.setattr("lion_engines.torch.runners.threads._openmp", lambda process: None)
    Twin(lion_core.Lamb(), shapes=THREADED, fused=True).run(2)


@pytest.mark.usefixtures("two_threads")
def test_two_threads_with_an_optimizer_each():
    twins = [Twin(rule, shapes=THREADED, fused=True) for rule in (LION, LION.replace(lr=0.5))]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda twin: twin.run(5), twins))


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("size", [5, 400_003])
def test_parameters_that_share_memory_get_both_updates(mode, size):
    memory = torch.zeros(size)
    params = [part.requires_grad_() for part in (memory[:], memory[:], memory[2:])]
    for at, param in enumerate(params):
        param.grad = torch.full_like(param, -(2.0**at))
    lion_torch.SGD(params, lr=1, **mode).step()
    assert memory.tolist() == [3, 3] + [7] * (size - 2)


@pytest.mark.parametrize("while_waiting", [False, True])
def test_an_interrupted_pass_waits_for_its_threads(while_waiting):
    started, finished, main = threading.Event(), threading.Event(), threading.get_ident()

    def work():
        if threading.get_ident() != main:
            started.set()
            time.sleep(0.1)
            if while_waiting:
                signal.pthread_kill(main, signal.SIGUSR1)
            time.sleep(0.1)
            finished.set()
        elif started.wait(60) and not while_waiting:
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threads.in_parallel(work, 2)
    signal.signal(signal.SIGUSR1, before)
    assert finished.is_set()


def test_steps_go_on_after_an_interrupt_at_any_call():
    rule = lion_core.Lamb(clip=lion_core.Clip(global_norm=1.0))
    twin = Twin(rule, shapes={"a": (20,), "b": (3,)}, fused=True)
    twin.run()
    start, saved = copy.deepcopy((twin.expected, twin.state)), copy.deepcopy(twin.optimizer.state)

    def rewind():
        twin.expected, twin.state = start
        for (name, param), state in zip(twin.params.items(), saved.values(), strict=True):
            param.data.copy_(torch.from_numpy(twin.expected[name]))
            twin.optimizer.state[param] = copy.deepcopy(state)

    def interrupt(frame, event, argument):
        code = frame.f_code  # Python drops an error in a generator that it is closing.
        if "lion_torch" in code.co_filename and "<" not in code.co_name and next(calls) == moment:
            raise KeyboardInterrupt

    for moment in itertools.count(0, 3):  # noqa: B007 - `interrupt` reads it.
        calls, before = itertools.count(), sys.gettrace()
        rewind()
        try:
            sys.settrace(interrupt)
            twin.optimizer.step()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
        twin.optimizer.step()
        rewind()
        twin.run()
    assert moment > 30


@pytest.mark.huge
def test_the_last_of_more_than_2_to_the_31_elements_moves():
    param = torch.ones(2**31 + 5, dtype=torch.bfloat16, requires_grad=True)
    param.grad = torch.ones_like(param)
    for mode in ({"fused": True}, {"foreach": False}):
        clip = lion_core.Clip(norm=(2**31 + 5) ** 0.5 / 4)
        lion_torch.SGD([param], lr=1, clip=clip, kahan=False, **mode).step()
    assert param[-1] == param.min() == param.max() == 0.5
