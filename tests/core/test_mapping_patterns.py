"""Mapping into a fresh model: patterns, each framework's usual layouts, and the draft to edit."""

import json

import numpy as np
import pytest

from lion_porting.mapping import draft, match

RANDOM = np.random.default_rng(0)
QKV = ("query", "key", "value")


def blocks(shapes, fill=RANDOM.random):
    return {name.format(n): fill(shape) for n in range(2) for name, shape in shapes.items()}


FUSED = blocks({"h.{}.attn.qkv.weight": (12, 4), "h.{}.attn.qkv.bias": (12,)})
BY_HEAD = blocks(
    {f"block_{{}}/{x}/kernel": (4, 2, 2) for x in QKV}
    | {f"block_{{}}/{x}/bias": (2, 2) for x in QKV},
    np.zeros,
)
ONCE = {"block_*/{query,key,value}/*": "h.*.attn.qkv.*"}


def fresh(source, target, mapping=None):
    return match(source, target, mapping, verify=False, conventions=True)


def moved(source, target, mapping=None):
    found = fresh(source, target, mapping)
    found.check()
    return {name: link.apply(source) for name, link in found.links.items()}


def test_a_fused_layer_is_said_once_for_all_blocks_and_both_directions():
    split = moved(FUSED, BY_HEAD, ONCE)
    for at, name in enumerate(QKV):
        weight, bias = (FUSED[f"h.1.attn.qkv.{x}"][4 * at :][:4] for x in ("weight", "bias"))
        np.testing.assert_array_equal(split[f"block_1/{name}/kernel"], weight.T.reshape(4, 2, 2))
        np.testing.assert_array_equal(split[f"block_1/{name}/bias"], bias.reshape(2, 2))
    np.testing.assert_equal(moved(split, {n: 0 * x for n, x in FUSED.items()}, ONCE), FUSED)
    for pair in ((FUSED, split), (split, FUSED)):  # As `diff` and a restore of state alone do.
        assert [x.verified for x in match(*pair, ONCE).links.values()] == [True] * len(pair[1])


@pytest.mark.parametrize("backwards", [False, True])
def test_a_fused_layer_of_unknown_order_is_offered_and_not_guessed(backwards):
    pair = (moved(FUSED, BY_HEAD, ONCE), {n: 0 * x for n, x in FUSED.items()})
    pair = pair if backwards else (FUSED, BY_HEAD)
    found = fresh(*pair)
    assert not found.links
    offered = json.loads(draft.text(found.drafts))
    assert len(offered) == 2
    chosen = {key: text.split()[1] for key, text in offered.items()}
    np.testing.assert_equal(moved(*pair, chosen), moved(*pair, ONCE))


def test_parts_that_alternate_by_head():
    steps = {"from": "h.*.attn.qkv.weight", "split": [2, 3, 2, 4], "transpose": [2, 0, 1]}
    mapping = {f"block_*/{x}/kernel": steps | {"take": [1, at]} for at, x in enumerate(QKV)}
    found = moved(FUSED, BY_HEAD, mapping | {"*/bias": None})
    weight = FUSED["h.0.attn.qkv.weight"]
    np.testing.assert_array_equal(found["block_0/key/kernel"][:, 1], weight[8:10].T)
    assert len(found) == 6


def test_gpt2s_layers_come_both_ways_so_their_neighbours_decide():
    """Hugging Face's has inputs first, and nanoGPT's outputs."""
    shapes = {"h.{}.attn.c_attn.weight": (4, 12), "h.{}.attn.c_proj.weight": (4, 4)}
    source = blocks(shapes)
    for turn in (np.transpose, np.asarray):
        wanted = {
            n.replace(".", "/").replace("weight", "kernel"): turn(x) for n, x in source.items()
        }
        np.testing.assert_equal(moved(source, {n: 0 * x for n, x in wanted.items()}), wanted)


def test_a_square_matrix_whose_name_shows_no_layout_is_offered_both_ways():
    found = fresh({"fc.weight": RANDOM.random((3, 3))}, {"fc/w": np.zeros((3, 3))})
    entry = json.loads(draft.text(found.drafts))["fc/w"]
    assert entry == {"from": "fc.weight", "transpose": "? [0, 1] or [1, 0]", "reshape": [3, 3]}


def test_layers_whose_order_no_number_shows_are_not_paired():
    source = {f"attn.{x}_proj.weight": RANDOM.random((3, 3)) for x in "kvq"}
    assert not fresh(source, {f"Dense_{n}/kernel": np.zeros((3, 3)) for n in range(3)}).links


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"layer_*/query/*": "h.*.attn.qkv.*"}, "has the key 'layer_"),
        ({"block_*/{query,nope}/*": "h.*.attn.qkv.*"}, "has the key 'block_0/nope/kernel'"),
        ({"block_*/{query,key,value}/*": "h.*.qkv.*"}, "names 'h.0.qkv.kernel'"),
        ({"block_*/{query,key,value}/*": "h.*.attn.qkv.bias"}, "as many stars"),
        ({"block_*/{query,key}/*": "h.*.attn.qkv.*"}, "sizes differ"),
        ({"{a,b}/{c,d}": None}, "two lists in braces"),
        ({"block_0/key/bias": {"from": "h.0.attn.qkv.bias", "slice": 1}}, "slice"),
    ],
)
def test_a_pattern_that_does_not_fit_is_named(mapping, message):
    with pytest.raises((ValueError, TypeError), match=message):
        moved(FUSED, BY_HEAD, mapping)
