"""A transformer ported from torch to flax: `diff` passes each correct port, and names each fault.

Unless a row gives one, the flax side has no rule, so `diff` has to work its optimizer out.
"""

from functools import cache

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lion_core
import lion_jax
from tests.support.command import main

from . import transformer as t
from .transformer import Model, adamw

LIMIT = 2.5  # The steps' norms are 7.7, 7.7, 7.6, 6.3, 5.1, 7.7, 8.0 and 5.7.
CLIPS = {"clip": LIMIT}
WIDE = {"rows": 16}  # More tokens than any layer is wide.
TOLD = {
    "rule": lion_core.AdamW(weight_decay=t.DECAY, like="optax"),
    "learning_rate": t.schedule,
    "mask": t.matrices,
}


def clipped(limit=LIMIT):
    return optax.chain(optax.clip_by_global_norm(limit), adamw())


def ours(**settings):
    return lion_jax.adamw(t.schedule, weight_decay=t.DECAY, mask=t.matrices, **settings)


def model(since=0, **fields):
    return {"how": lambda step: Model(**fields) if step >= since else Model()}


def eps(value, *layers):
    return {"eps": tuple(value if at in layers else 1e-5 for at in range(5))}


def resumed(*lost, **more):
    """From torch's weights and moments."""

    def port(saved):
        weights, mu, nu = saved
        state = {"mu": t.to_flax(mu), "nu": t.to_flax(nu), "count": jnp.int32(t.RESUMED)}
        resume = {name: x for name, x in state.items() if name not in lost}
        return {"weights": weights, "resume": resume, **more}

    return port


def changed(name, change):
    weights = t.fresh_weights()
    return {"weights": weights | {name: change(weights[name])}}


def row(name, torch, flax, *expected, ci=False):
    return pytest.param(torch, flax, expected, id=name, marks=() if ci else pytest.mark.slow)


CORRECT = [
    row("warm-up from 0", {}, {}),
    row("the rule is given", {}, TOLD),
    row("clipping in the loop and in the chain", CLIPS, {"optimizer": clipped()}, ci=True),
    row("clipping in the chain, which the rule lacks", CLIPS, {"optimizer": clipped(), **TOLD}),
    row("clipping in the rule", CLIPS, {"optimizer": ours(clip=lion_core.Clip(global_norm=LIMIT))}),
    row("clipping of some steps", {"clip": 7}, {"optimizer": clipped(7)}),
    row("clipping of one late step", {"clip": 7.8}, {"optimizer": clipped(7.8)}),
    row("clipping of some steps, resumed", {"clip": 7}, resumed(optimizer=clipped(7), **TOLD)),
    row(
        "clipping of some steps, resumed without a rule", {"clip": 7}, resumed(optimizer=clipped(7))
    ),
    row("accumulation in both", {"micro": 2}, {"micro": 2}),
    row("accumulation in torch alone", {"micro": 2}, {}),
    row("resumed", {}, resumed(**TOLD)),
    row("resumed without a rule", {}, resumed()),
    row("resumed with clipping", CLIPS, resumed(optimizer=clipped())),
    row("late windows", {"start": 6}, {"start": 5, **TOLD}),
    row("a fused qkv", {"fused": True}, {}),
    row("a wide batch", WIDE, WIDE),
    row("a wide batch, resumed with clipping", WIDE | CLIPS, resumed(optimizer=clipped(), **WIDE)),
]

AHEAD = {"optimizer": adamw(learning_rate=lambda count: t.schedule(count + 1))}
L2 = optax.chain(optax.add_decayed_weights(t.DECAY, t.matrices), optax.adam(t.schedule))
PLANTED = [
    row("eps", {}, {"optimizer": adamw(eps=1e-6)}, 2, "eps is 1e-08 in A and 1e-06 in B"),
    row("eps, stated", {}, {"optimizer": ours(eps=1e-6)}, 2, "eps is 1e-08 in A and 1e-06 in B"),
    row("b2", {}, {"optimizer": adamw(b2=0.95)}, 2, "betas is (0.9, 0.999) in A and (0.9, 0.95)"),
    row(
        "decay", {}, {"optimizer": adamw(weight_decay=0.01)}, 2, "weight_decay is 0.1 in A and 0.01"
    ),
    row("L2 decay", {}, {"optimizer": L2}, 2, "decay is 'decoupled' in A and 'l2' in B"),
    row(
        "no decay mask, with clipping in both",
        CLIPS,
        {"optimizer": optax.chain(optax.clip_by_global_norm(LIMIT), adamw(mask=None))},
        2,
        "Cause: the weight decay's mask, which covers 'h.0.ln_1.",
    ),
    row(
        "no decay mask, with clipping in the rule",
        CLIPS,
        {
            "optimizer": lion_jax.adamw(
                t.schedule, weight_decay=t.DECAY, clip=lion_core.Clip(global_norm=LIMIT)
            )
        },
        2,
        "Cause: the weight decay's mask, which covers 'h.0.ln_1.",
    ),
    row("no decay mask", {}, {"optimizer": adamw(mask=None)}, 2, "mask, which covers 'h.0.ln_1."),
    row("schedule ahead", {}, AHEAD, 1, "B's schedule is 1 step ahead of A's"),
    row("schedule behind", {"ahead": 1}, {}, 1, "B's schedule is 1 step behind A's"),
    row("schedule behind, stated", {"ahead": 2}, TOLD, 1, "B's schedule is 2 steps behind A's"),
    row(
        "half the lr",
        {},
        {"optimizer": adamw(learning_rate=lambda count: t.schedule(count) / 2)},
        2,
        "B's lr is 0.5 times A's",
    ),
    row("no clipping", CLIPS, {}, 2, f"clip is Clip(global_norm={LIMIT}) in A and None in B"),
    row("no clipping, stated", CLIPS, TOLD, 2, "in A and None in B"),
    row(
        "clipping in flax alone",
        {},
        {"optimizer": clipped()},
        2,
        f"Cause: clip is None in A and Clip(global_norm={LIMIT}) in B.",
    ),
    row("no clipping of one late step", {"clip": 7.8}, {}, 7, "clip is Clip(global_norm=7.8) in A"),
    row(
        "clipping at another limit",
        CLIPS,
        {"optimizer": clipped(7)},
        2,
        "Cause: clip is Clip(global_norm=2.5) in A and Clip(global_norm=7.0) in B.",
    ),
    row(
        "clipping of some steps in flax alone",
        {},
        {"optimizer": clipped(7)},
        2,
        "Cause: clip is None in A and Clip(global_norm=7.0) in B.",
    ),
    row("loss scale", {}, model(loss_scale=4.0), 1, "B's gradients are 4 times A's"),
    row("micro-batches summed", {"micro": 2}, {"micro": 2, **model(loss_scale=2.0)}, 1, "2 times"),
    row("label smoothing", {}, model(smoothing=0.1), 1, "the loss, its labels"),
    row("other data", {}, {"skip": 3}, 4, "Cause: the data."),
    row(
        "flax's LayerNorm eps", {}, model(**eps(1e-6, *range(5))), 1, "the model, in", "'h.0.ln_1'"
    ),
    row("one LayerNorm's eps", {}, model(**eps(1e-6, 2)), 1, "the model, in", "'h.1.ln_1'"),
    row(
        "LayerNorm eps, resumed",
        {},
        resumed(**model(**eps(1e-6, 1)), **TOLD),
        5,
        "the model, in 'h.0.ln_2'",
        ci=True,
    ),
    row(
        "LayerNorm eps, after drift",
        {},
        model(since=4, **eps(1e-6, *range(5))),
        5,
        "the model, in 'h.0.ln_1'",
    ),
    row(
        "LayerNorm eps, with clipping",
        CLIPS,
        {"optimizer": clipped(), **model(**eps(1e-3, 3))},
        1,
        "the model, in 'h.1.ln_2'",
    ),
    row("flax's GELU", {}, model(tanh_gelu=(True, True)), 1, "'h.0.mlp.up' and 'h.0.mlp.down'"),
    row("one GELU", {}, model(tanh_gelu=(False, True)), 1, "'h.1.mlp.up' and 'h.1.mlp.down'"),
    row("attention's scale", {}, model(query_scale=(1.0, 4.0)), 1, "'h.1.attn.v' and 'h.1.attn.o'"),
    row(
        "GELU, with a fused qkv", {"fused": True}, model(tanh_gelu=(False, True)), 1, "'h.1.mlp.up'"
    ),
    row("no causal mask", {}, model(causal=(False, False)), 1, "'h.0.attn.v' and 'h.0.attn.o'"),
    row(
        "a missed transpose",
        {},
        lambda saved: changed("h.1.attn.o.weight", np.transpose),
        1,
        "'h.1.attn.o.weight' is transposed",
    ),
    row(
        "a layer that was not loaded",
        {},
        lambda saved: changed("head.weight", lambda _: t.fresh_weights(seed=1)["head.weight"]),
        1,
        "the initial values of 'head.weight'",
    ),
    row("a moment lost in the resume", {}, resumed("nu", **TOLD), 5, "slot 'exp_avg_sq'"),
    row(
        "wide: LayerNorm eps",
        WIDE,
        WIDE | model(**eps(1e-6, *range(5))),
        1,
        "the model, in 'h.0.ln_1'",
    ),
    row(
        "wide: one eps",
        WIDE,
        WIDE | model(**eps(1e-3, 2)),
        1,
        "the model, in 'h.1.ln_1'",
    ),
    row(
        "wide: LayerNorm eps, resumed",
        WIDE,
        resumed(**WIDE, **model(**eps(1e-6, 0))),
        5,
        "the model, in 'h.0.ln_1'",
    ),
    row("wide: one GELU", WIDE, WIDE | model(tanh_gelu=(False, True)), 1, "'h.1.mlp.up'"),
    row("wide: attention's scale", WIDE, WIDE | model(query_scale=(1.0, 4.0)), 1, "in 'h.1.attn'"),
    row(
        "wide: label smoothing", WIDE, WIDE | model(smoothing=0.1), 1, "Cause: the loss, its labels"
    ),
    row("wide: other data", WIDE, WIDE | {"skip": 3}, 4, "Cause: the data"),
]


@pytest.fixture(scope="module")
def torch_run(tmp_path_factory):
    @cache
    def run(**options):
        folder = tmp_path_factory.mktemp("torch")
        return folder, t.train_torch(folder, **options)

    return run


@pytest.fixture
def diff(torch_run, tmp_path, capsys):
    """The exit code and the output."""

    def run(torch, flax, order=1):
        folder, saved = torch_run(**torch)
        port = {"optimizer": adamw(), "weights": t.fresh_weights()}
        t.train_flax(tmp_path, **port | (flax(saved) if callable(flax) else flax))
        code = main(["diff", *map(str, [folder, tmp_path][::order])])
        return code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(("torch", "flax", "expected"), CORRECT)
def test_a_correct_port_passes(diff, torch, flax, expected):
    code, text = diff(torch, flax)
    assert code == 0, text
    assert text.startswith("The runs differ only by rounding")
    assert "would not show" not in text


@pytest.mark.parametrize(("torch", "flax", "expected"), PLANTED)
def test_the_first_line_names_the_fault(diff, torch, flax, expected):
    code, text = diff(torch, flax)
    step, *words = expected
    assert code == 1, text
    assert text.startswith(f"The runs diverge at step {step}."), text
    assert all(each in text.partition("\n")[0] for each in words), text


@pytest.mark.slow
@pytest.mark.parametrize(("torch", "flax", "expected"), CORRECT + PLANTED)
def test_the_verdict_is_the_same_with_flax_as_a(diff, torch, flax, expected):
    code, text = diff(torch, flax, order=-1)
    assert code == bool(expected), text
    assert not expected or text.startswith(f"The runs diverge at step {expected[0]}."), text
