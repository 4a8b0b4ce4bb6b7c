"""8-bit slots: the spec's text in exact fractions, and what the format is chosen for."""

import bisect
import math
from fractions import Fraction

import numpy as np
import pytest

from lion_core import SGD, Adagrad, Adam, AdamW, Lion, Part, Partition, RMSprop, Rule, State
from lion_core import extend as ex
from lion_core._compile.codes import constant_codes, converted
from lion_core._compile.layout import chunks
from tests.support.identical import assert_identical
from tests.support.own_rules import OWN_RULES

from .helpers import EVERY_RULE, train

TINY = 2.0**-126


class Keep(ex.Rule, name="tests.Keep"):
    """Stores the gradient, and moves by what it stored before."""

    slots = {"last": ex.Slot()}

    def update(self, p, g, s):
        last, s.last = s.last, g
        return last


def levels(signed):
    top, fine = (126, 5) if signed else (254, 11)
    found = [Fraction(2)]
    for octave in range(40):
        steps = 16 if octave < fine else 4
        found += [(2 - Fraction(n, steps)) / 2**octave for n in range(1, steps + 1)]
    return found[top::-1]


def stored(block, count):
    """One block's bytes, and the values that they stand for."""
    has_nan = any(x != x for x in block)
    signed = any(x < 0 for x in block) and not has_nan
    sizes = [Fraction(min(abs(x), 2.0**128)) if x == x else 0 for x in block]
    top, grid = max(sizes), levels(signed)
    e = 255 if has_nan else next(e for e in range(255) if top <= Fraction(2) ** (e - 126))
    codes, values = [], []
    for i, (x, size) in enumerate(zip(block, sizes, strict=True)):
        y = size / Fraction(2) ** (e - 127)
        j = bisect.bisect_left(grid, y) - 1
        position = j + (y - grid[j]) / (grid[j + 1] - grid[j]) if j >= 0 else 0
        dither = 2**18 if count is None else (324027 * count + 217167 * i) % 2**19
        s = 2 if i < 9 else 1
        k = s * math.floor(Fraction(position) / s + Fraction(dither, 2**19))
        k = 0 if x == 0 or e in (0, 255) else k if signed else max(k, s)
        byte = 0 if e in (0, 255) else k + 128 * (x < 0)
        codes.append(byte + ((256 * signed + e) >> (8 - i) & 1 if i < 9 else 0))
        value = float(grid[k]) * 2.0 ** (e - 127) if k else 0
        value = 0 if value <= TINY else math.inf if value == 2.0**128 else value
        values.append(math.nan if e == 255 else math.copysign(value, x))
    return np.array(codes, np.uint8).view(np.int8), np.array(values, np.float32)


def hard_blocks():
    random = np.random.default_rng(0)
    wide = random.normal(size=256) * 2.0 ** random.integers(-35, 1, 256)
    wide[[3, 40]] = 0
    blocks = [sign(wide) * scale for sign in (np.positive, np.abs) for scale in (1, 1e-33, 1e37)]
    for edge in (np.inf, -np.inf, np.nan, 3.4e38, 8, -8, np.nextafter(np.float32(8), 9)):
        blocks.append(np.concatenate([np.abs(wide[1:]), [edge]]))
    blocks += [
        np.append(wide[1:], np.nan),
        np.zeros(256),
        np.full(256, -TINY),
        np.full(256, 1.5 * TINY),
    ]
    blocks.append(random.normal(size=300))
    return [np.where(abs(x) < TINY, 0, x).astype(np.float32) for x in blocks]


@pytest.mark.parametrize("count", [0, 77, 2**31 - 3, None])
def test_the_bytes_and_their_values_are_the_specs(count):
    blocks = hard_blocks()
    codes, values = map(
        np.concatenate, zip(*(stored(x.tolist(), count) for x in blocks), strict=True)
    )
    x = np.concatenate(blocks)
    if count is None:
        assert_identical(converted(x, "int8"), codes)
        assert_identical(converted(codes, "float32"), values)
        return
    rule, zeros = Keep(slot_dtype="int8"), np.zeros_like(x)
    _, state = rule.step(zeros, x, State(count, rule._id, rule.init(x).slots))
    assert_identical(state.slots["last"], codes)
    assert_identical(rule.step(zeros, zeros, state)[0], values)


def test_the_lowest_levels_are_as_the_spec_says():
    assert [levels(signed)[1] for signed in (True, False)] == [1.75 * 2**-16, 1.75 * 2**-30]


@pytest.mark.parametrize("count", [0, 1, 2, 3])
def test_storing_what_was_loaded_changes_no_value(count):
    random = np.random.default_rng(count)
    x = random.normal(size=(600, 256)) * 2.0 ** random.integers(-33, 1, (600, 256))
    x[::3] = abs(x[::3])
    x[1::3, 1:], x[1::3, 0] = abs(x[1::3, 1:]), -1e-12  # These lose their one negative value.
    x[::2, 20] = 4.001  # These mostly lose their highest power of two.
    loaded = converted(converted(x, "int8"), "float32")
    rule = Keep(slot_dtype="int8")
    _, state = rule.step(loaded, loaded, State(count, rule._id, rule.init(loaded).slots))
    assert_identical(converted(state.slots["last"], "float32"), loaded)


@pytest.mark.parametrize("size", [256, 257, 511, 512, 2**15 + 255, 2**15 + 256])
def test_any_size_converts_as_a_step_stores(size):
    x = converted(converted(np.random.default_rng(0).normal(size=size), "int8"), "float32")
    _, state = train(Keep(slot_dtype="int8"), x, [x])
    assert_identical(converted(state.slots["last"], "float32"), x)
    for value in (0.0, 0.1, -3.0):
        assert_identical(constant_codes((size,), value), converted(np.full(size, value), "int8"))


def test_chunks_keep_a_remainder_with_the_last_block():
    rows = chunks([0, 5, 1024, 1279, 1280], 1024).tolist()
    assert rows == [[1, 0, 5], [2, 0, 1024], [3, 0, 1279], [4, 0, 1024], [4, 1024, 1280]]


def noisy_run(rule, steps=60, shape=(32, 128)):
    """The distance moved. Each element's gradient has a mean and a scale of its own."""
    random = np.random.default_rng(0)
    scale, mean = np.exp(random.normal(size=shape)), random.normal(size=shape) / 3
    grads = [(scale * (mean + random.normal(size=shape))).astype(np.float32) for _ in range(steps)]
    start = random.normal(size=shape).astype(np.float32)
    return train(rule, start, grads)[0] - start


def sampled(rule):
    marks = [] if rule._name in ("Lion", "AdamW", "Adagrad", "tests.Signum") else [pytest.mark.slow]
    return pytest.param(rule, marks=marks, id=rule._name)


@pytest.mark.parametrize("rule", [sampled(rule) for rule in (*EVERY_RULE, *OWN_RULES[:3])])
def test_sixty_noisy_steps_stay_near_float32s(rule):
    exact, coded = noisy_run(rule), noisy_run(rule.replace(slot_dtype="int8"))
    error = np.linalg.norm(coded - exact) / np.linalg.norm(exact)
    has_full_slots = any(slot.axes is None for slot in rule._slots_of(exact.shape).values())
    assert 0 < error < 0.15 if has_full_slots else error == 0


@pytest.mark.parametrize("factor", [0.0, 2.0])
def test_a_slow_average_follows_a_change(factor):
    """A step moves it by a thirtieth of a level, so rounding to the nearest would freeze it."""
    rule, grad = Adam(slot_dtype="int8"), np.linspace(0.5, 1, 256, dtype=np.float32)
    slots = {name: converted(grad**2, "int8") for name in rule.slots}
    state = State(10_000, rule._id, slots)
    for _ in range(200):
        _, state = rule.step(grad, factor * grad, state)
    expected = grad**2 * (factor**2 + (1 - factor**2) * 0.999**200)
    ratios = converted(state.slots["exp_avg_sq"], "float32") / expected
    assert abs(ratios.mean() - 1) < 0.02
    assert abs(ratios - 1).max() < 0.15


def test_no_step_blows_up_beside_gradients_of_any_size():
    random, rule = np.random.default_rng(0), Adam(lr=1.0, eps=1e-30, slot_dtype="int8")
    scales = 10.0 ** random.uniform(-9, 0, 2048)
    p = np.zeros(2048, np.float32)
    state = rule.init(p)
    for _ in range(40):
        step, state = rule.step(p, (scales * random.normal(size=2048)).astype(np.float32), state)
        assert abs(step).max() < 1.5
        assert converted(state.slots["exp_avg_sq"], "float32").min() > 0


@pytest.mark.parametrize("slots", ["int8", {"grad_avg": "int8"}], ids=str)
def test_centered_rmsprop_survives_a_steady_gradient(slots):
    """The rounded mean's square would exceed the rounded mean of the squares."""
    rule = RMSprop(1.0, alpha=0.5, centered=True, slot_dtype=slots)
    grad = np.linspace(1, 2, 256, dtype=np.float32)
    _, state = train(rule, grad, [grad] * 20)
    step, _ = rule.step(0 * grad, grad, state)
    assert step == pytest.approx(-(8**0.5), rel=0.1)


@pytest.mark.parametrize("outlier", [np.nan, np.inf, -1e30, 1e6])
@pytest.mark.parametrize("kind", [AdamW, Lion])
def test_an_outlier_harms_only_its_block(kind, outlier):
    random, rule = np.random.default_rng(0), kind(slot_dtype="int8")
    start, *grads = random.normal(size=(5, 10, 100)).astype(np.float32)
    clean, clean_state = train(rule, start, grads)
    grads[1].flat[300] = outlier
    harmed, state = train(rule, start, grads)
    others = np.arange(1000).reshape(10, 100) // 256 != 1
    assert_identical(harmed[others], clean[others])
    for name, codes in state.slots.items():
        assert_identical(codes[others], clean_state.slots[name][others])
        assert (codes != clean_state.slots[name]).any()


def test_a_slot_takes_a_byte_an_element_unless_the_tensor_is_small_or_complex():
    shapes = {"block": (16, 16), "small": (255,), "empty": (0, 300)}
    params = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    params |= {"wide": np.ones(3), "complex": np.ones(300, np.complex64)}
    rule = Adam(slot_dtype={"exp_avg": "bfloat16", "exp_avg_sq": "int8"})
    _, state = train(rule, params, [params])
    slots = state.slots["exp_avg_sq"]
    assert list(state.slots) == ["exp_avg", "exp_avg_sq"]
    assert {name: x.dtype.name for name, x in slots.items()} == {
        "block": "int8",
        "small": "float32",
        "empty": "float32",
        "wide": "float64",
        "complex": "complex64",
    }
    assert slots["block"].nbytes == 256
    assert state.slots["exp_avg"]["small"].dtype.name == "bfloat16"


def test_a_starting_value_is_stored_like_any_other():
    state = Adagrad(initial_accumulator_value=0.1, slot_dtype="int8").init(np.ones(600, np.float32))
    assert converted(state.slots["sum"], "float32") == pytest.approx(0.1, rel=0.02)


def test_a_partition_hands_it_to_its_parts():
    params = {"w": np.ones((20, 20), np.float32), "b": np.ones(300, np.float32)}
    parts = [Part(AdamW(), min_rank=2), SGD(momentum=0.9)]
    mixed, _ = train(Partition(parts, slot_dtype="int8"), params, [params] * 3)
    for name, rule in (("w", parts[0].rule), ("b", parts[1])):
        alone, _ = train(rule.replace(slot_dtype="int8"), params[name], [params[name]] * 3)
        assert_identical(mixed[name], alone)


def test_json_keeps_it():
    rule = AdamW(slot_dtype={"exp_avg_sq": np.int8})
    assert Rule.from_json(rule.to_json()) == rule == AdamW(slot_dtype={"exp_avg_sq": "int8"})
