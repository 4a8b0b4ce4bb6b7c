"""Matching two sets of weights: by values, by names, by the user's word, and never by guessing."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from lion_porting.mapping import match
from tests.porting.work import lines_run


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def sources_of(found):
    found.check()
    return {name: link.sources[0] for name, link in found.links.items()}


LAYOUTS = {
    "unchanged": ((6, 6), lambda w: w),
    "dense": ((3, 5), lambda w: w.T),
    "square": ((6, 6), lambda w: w.T),
    "convolution": ((4, 4, 3, 3), lambda w: w.transpose(2, 3, 1, 0)),
    "pointwise": ((4, 4, 1, 1), lambda w: w.transpose(2, 3, 1, 0)),
    "depthwise": ((8, 1, 3, 3), lambda w: w.transpose(2, 3, 1, 0).reshape(3, 3, 4, 2)),
    "flatten": (
        (10, 8 * 36),
        lambda w: w.reshape(10, 8, 6, 6).transpose(2, 3, 1, 0).reshape(-1, 10),
    ),
    "norm after a flatten": ((36,), lambda w: w.reshape(4, 9).T.ravel()),
    "heads in": ((16, 16), lambda w: w.T.reshape(16, 2, 8)),
    "heads out": ((16, 16), lambda w: w.T.reshape(2, 8, 16)),
    "bias of heads": ((16,), lambda w: w.reshape(2, 8)),
    "scalar": ((), lambda w: w.reshape(1)),
    "empty": ((0, 3), lambda w: w.T),
}
CASTS = {
    "float32": lambda w: w,
    "float64": lambda w: w.astype(np.float64),
    "bfloat16": lambda w: w.astype(bfloat16),
    "through float16": lambda w: w.astype(np.float16).astype(np.float32),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_found_from_the_values_whichever_side_was_cast(name):
    shape, port = LAYOUTS[name]
    weight, slot = normal(*shape), normal(*shape, seed=1)
    for cast in CASTS.values() if shape else [CASTS["float32"], CASTS["bfloat16"]]:
        for source, target in ((weight, cast(port(weight))), (cast(weight), port(weight))):
            link = match({"a": source}, {"z": target}).links["z"]
            assert link.verified
            assert link.whole
            np.testing.assert_array_equal(link.apply({"a": slot}), port(slot))
            np.testing.assert_array_equal(eval(str(link.arrange))(slot), port(slot))


def test_random_layouts_are_found():
    random = np.random.default_rng(0)
    for _ in range(40):
        split = tuple(random.integers(2, 7, random.integers(2, 6)))
        weight = normal(*split).reshape(split[0], -1)
        ported = weight.reshape(split).transpose(random.permutation(len(split))).reshape(-1)
        np.testing.assert_array_equal(
            match({"a": weight}, {"z": ported}).links["z"].apply({"a": weight}), ported
        )


def test_rows_of_zeros_nan_and_complex_numbers_do_not_hide_a_layout():
    shape, port = LAYOUTS["flatten"]
    padded, diverged = normal(*shape), normal(*shape, seed=1)
    padded[0], diverged[0, :5] = 0, np.nan
    source = {"padded": padded, "diverged": diverged, "complex": normal(*shape, seed=2) * 1j}
    found = match(source, {name.upper()[::-1]: port(w) for name, w in source.items()})
    assert list(sources_of(found).values()) == list(source)


def test_values_outrank_names():
    a, b = normal(3, 3), normal(3, 3, seed=1)
    found = match({"x.weight": a, "y.weight": b}, {"x/kernel": b.T, "y/kernel": a.T})
    assert sources_of(found) == {"x/kernel": "y.weight", "y/kernel": "x.weight"}


def test_zero_biases_follow_their_layers_even_against_their_names():
    a, b, zeros = normal(3, 3), normal(3, 3, seed=1), np.zeros(3, np.float32)
    source = {"x.weight": a, "x.bias": zeros, "y.weight": b, "y.bias": zeros}
    target = {"x/kernel": b.T, "x/bias": zeros, "y/kernel": a.T, "y/bias": zeros}
    assert sources_of(match(source, target))["x/bias"] == "y.bias"


def test_equal_tensors_are_told_apart_by_names_in_any_spelling():
    ones = np.ones(4, np.float32)
    source = {"module.norms.0.weight": ones, "module.norms.1.weight": ones, "module.w": normal(2)}
    target = {"params/norms_1/scale": ones, "params/norms_0/scale": ones, "params/v": normal(2)}
    assert sources_of(match(source, target))["params/norms_1/scale"] == "module.norms.1.weight"


@pytest.mark.parametrize("value", [0, 1])
def test_equal_tensors_without_telling_names_are_refused_with_their_candidates(value):
    same = np.full(4, value, np.float32)
    source, target = {"a.bias": same, "b.bias": same}, {"x/beta": same, "y/beta": same}
    with pytest.raises(
        ValueError, match=r"'x/beta' has the values of several.* 'a.bias', 'b.bias'"
    ):
        match(source, target).check()
    found = match(source, target, {"x/beta": "b.bias"})
    assert sources_of(found) == {"x/beta": "b.bias", "y/beta": "a.bias"}


def test_one_source_does_not_go_to_two_targets_unasked():
    found = match({"tied": normal(5, 2)}, {"in": normal(5, 2), "out": normal(5, 2).T})
    assert not found.links
    assert "but so has 'out'" in found.problems["in"]


@pytest.mark.parametrize("matrix", [normal(4, 4) + normal(4, 4).T, np.zeros((4, 4), np.float32)])
def test_a_symmetric_matrix_is_refused_with_both_layouts(matrix):
    source, target = {"w": matrix}, {"w": matrix}
    with pytest.raises(ValueError, match=r"lambda w: w; lambda w: w.transpose\(\(1, 0\)\)"):
        match(source, target).check()
    assert match(source, target, {"w": ("w", np.transpose)}).links["w"].verified
    assert match(source, target, same_framework=True).links["w"].arrange.keeps_order


def test_a_constant_matrix_that_may_follow_a_flatten_is_refused():
    head, kernel = np.zeros((5, 12), np.float32), normal(4, 2, 1)
    assert match({"head": head}, {"head": head.T}).links
    found = match({"conv": kernel, "head": head}, {"conv": kernel, "head": head.T})
    assert "follows a flatten" in found.problems["head"]


def test_one_wrong_element_fails_the_verification():
    weight = normal(40, 50)
    ported = weight.T.copy()
    ported[17, 23] = np.nextafter(ported[17, 23], np.float32(9))
    source, target = {"fc.weight": weight}, {"fc/kernel": ported}
    assert "name of 'fc.weight', but not its values" in match(source, target).problems["fc/kernel"]
    for entry in ("fc.weight", ("fc.weight", np.transpose)):
        assert "does not hold" in match(source, target, {"fc/kernel": entry}).problems["fc/kernel"]


def test_without_verification_names_and_shapes_decide_where_they_can():
    source = {"a.weight": normal(3, 5), "b.weight": normal(3, 3), "c.weight": normal(2, 7)}
    target = {"a/kernel": normal(5, 3), "b/kernel": normal(3, 3, seed=1), "d/kernel": normal(7, 2)}
    found = match(source, target, verify=False)
    assert [(name, link.how, link.verified) for name, link in found.links.items()] == [
        ("a/kernel", "name", False)
    ]
    assert "do not show the layout" in found.problems["b/kernel"]
    assert "Of its size are 'c.weight'" in found.problems["d/kernel"]


def test_tensors_are_split_joined_and_skipped_by_the_mapping():
    joined = normal(6, 2)
    parts = {"q": joined[:2].T, "k": joined[2:4].T, "v": joined[4:].T}
    split = {n: ("qkv", lambda w, at=at: w[2 * at : 2 * at + 2].T) for at, n in enumerate(parts)}
    found = match(
        {"qkv": joined, "old": normal(3)}, {**parts, "new": normal(4)}, {**split, "new": None}
    )
    assert (list(found.links), found.problems, found.unused) == (["q", "k", "v"], {}, ["old"])
    assert not found.links["k"].whole
    link = match(parts, {"qkv": joined}, {"qkv": (list(parts), lambda *w: np.hstack(w).T)}).links[
        "qkv"
    ]
    np.testing.assert_array_equal(link.apply(parts), joined)


@pytest.mark.parametrize(
    ("mapping", "error", "message"),
    [
        (["z"], TypeError, "must be a dict"),
        ({"y": "a"}, ValueError, "has the key 'y', but the target's tensors are 'z'"),
        ({"z": "b"}, ValueError, "names 'b', but the source's tensors are 'a'"),
        ({"z": ["a", "a"]}, TypeError, "must be a name"),
        ({"z": ("a", lambda w: w)}, ValueError, r"returns shape \(2, 3\)"),
        ({"z": ("a", lambda w: w[5])}, ValueError, "failed: IndexError"),
        ({"z": ("a", lambda w: w.T / 2)}, ValueError, "must only move elements"),
        ({"z": ("a", lambda w: 5 - w.T)}, ValueError, "must only move elements"),
        ({"z": ("a", lambda w: w.T[[0, 0, 1]])}, ValueError, "each at most once"),
    ],
)
def test_a_bad_mapping_is_refused(mapping, error, message):
    with pytest.raises(error, match=message):
        match({"a": normal(2, 3)}, {"z": normal(2, 3).T}, mapping)


def corners_zeroed(at):
    weight = normal(4, 4, seed=at)
    weight[0, 0] = weight[-1, -1] = 0
    return weight


MANY = {
    "distinct": lambda at: normal(4, 4, seed=at),
    "zeros": lambda at: 0 * normal(4, 4, seed=at),  # Of both signs.
    "copies": lambda at: normal(4, 4),
    "near 1": lambda at: 1 + normal(4, 4, seed=at) / 2**12,
    "equal corners": corners_zeroed,
}
PORTS = {
    "by name": ("layer{}", lambda w: w),
    "renamed": ("other{}", lambda w: w),
    "halved": ("layer{}", lambda w: w.astype(bfloat16)),
    "fresh": ("other{}", lambda w: w + 1),
}


@pytest.mark.parametrize("values", MANY)
@pytest.mark.parametrize("port", PORTS)
def test_the_work_grows_linearly_with_the_tensors(values, port):
    def work(count):
        name, move = PORTS[port]
        source = {f"layer{at}": MANY[values](at) for at in range(count)}
        target = {name.format(at): move(w) for at, w in enumerate(source.values())}
        lines, found = lines_run(lambda: match(source, target, same_framework=True))
        settled = port != "fresh" and (port != "renamed" or values not in ("zeros", "copies"))
        expected = dict(zip(target, source, strict=True)) if settled else {}
        assert {name: link.sources[0] for name, link in found.links.items()} == expected
        return lines

    assert work(120) < 4.4 * work(30)


def test_zeros_of_either_sign_and_any_nan_are_equal_values():
    source = np.float32([1, 0.0, np.nan, 2])
    target = np.float32([1, -0.0, -np.nan, 2])
    assert match({"a": source}, {"z": target}).links["z"].verified


def test_rivals_for_one_source_are_counted():
    found = match({"tied": normal(3)}, {name: normal(3) for name in "abcd"})
    assert "but so has 'b' and 2 more" in found.problems["a"]
    assert "but so has 'a' and 2 more" in found.problems["d"]
