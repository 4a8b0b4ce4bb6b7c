"""Prodigy beside its authors' package, on a problem where `d` grows a thousandfold."""

import copy
import math

import prodigyopt
import pytest
import torch

import lion_core
import lion_torch

STEPS = 60


class Run:
    """A quadratic in three tensors, one of which starts at 0 and has a group of its own."""

    def __init__(self, kind, dtype=torch.float64, second=None, **settings):
        random = torch.Generator().manual_seed(0)
        shapes = (20, 16), (3, 5), (7,)
        self.goals, starts = (
            [torch.randn(shape, generator=random).bfloat16().double() for shape in shapes]
            for _ in range(2)
        )
        starts[-1].zero_()
        self.params = [x.to(dtype).requires_grad_() for x in starts]
        groups = [{"params": self.params[:2]}, {"params": self.params[2:], **(second or {})}]
        self.optimizer, self.steps = kind(groups, **settings), 0

    def train(self, steps=STEPS, lr=None, edit=lambda step, params: None):
        for _ in range(steps):
            for param, goal in zip(self.params, self.goals, strict=True):
                param.grad = (param.detach().double() - goal).to(param.dtype)
            edit(self.steps, self.params)
            for group in self.optimizer.param_groups if lr else ():
                group["lr"] = lr(self.steps)
            self.optimizer.step()
            self.steps += 1
        return self

    @property
    def d(self):
        return self.optimizer.param_groups[0]["d"]


def assert_alike(ours, theirs, tolerance=1e-7):
    assert ours.d == pytest.approx(theirs.d, rel=tolerance)
    assert theirs.d > 1e-3
    torch.testing.assert_close(ours.params, theirs.params, rtol=0, atol=tolerance, equal_nan=True)


def both(**settings):
    ours = Run(lion_torch.Prodigy, like="prodigyopt", fused=False, **settings)
    return ours, Run(prodigyopt.Prodigy, **settings)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"betas": (0.8, 0.99), "beta3": 0.9, "eps": 1e-3, "weight_decay": 0.1, "d_coef": 0.5},
        {"decouple": False, "weight_decay": 0.1, "growth_rate": math.inf, "slice_p": 1},
        {"betas": (0.0, 0.9), "growth_rate": 1.2, "d0": 1e-5, "fsdp_in_use": False},
        {"second": {"lr": 0.0}},
    ],
    ids=str,
)
def test_it_follows_the_authors(settings):
    assert_alike(*(run.train() for run in both(**settings)))


def late(step, params):
    params[0].grad = params[0].grad if step > 20 else None


def zeros_at_first(step, params):
    for param in params if step < 3 else ():
        param.grad.zero_()


def not_finite(step, params):
    params[0].grad[0, 0] += math.nan if step == 40 else 0


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "how",
    [
        {"lr": lambda step: min(step / 5, 1)},
        *({"edit": x} for x in (late, zeros_at_first, not_finite)),
    ],
    ids=["warm-up from 0", "late", "zeros", "not finite"],
)
def test_it_follows_them_at_the_edges(how):
    runs = both(use_bias_correction=True, safeguard_warmup=True, d_coef=8.0, weight_decay=0.1)
    assert_alike(*(run.train(**how) for run in runs))
    assert sum(int(x.isnan().sum()) for x in runs[0].params) == (how.get("edit") is not_finite)


def test_a_late_tensor_starts_from_its_own_weights_under_one_count():
    torchs, rule = Run(lion_torch.Prodigy, fused=False), lion_core.Prodigy()
    params = [x.detach().numpy().copy() for x in torchs.params]
    state = rule.init(params)
    for step in range(STEPS):
        grads = [x - goal.numpy() for x, goal in zip(params, torchs.goals, strict=True)]
        params, state = rule.step(params, [grads[0] if step > 20 else None, *grads[1:]], state)
    assert state.slots["d"] == torchs.train(edit=late).d


@pytest.mark.sampled(1)
@pytest.mark.parametrize("settings", [{}, {"betas": (0.0, 0.9), "growth_rate": 1.3}], ids=str)
def test_it_goes_on_from_their_state(settings):
    theirs = Run(prodigyopt.Prodigy, second={"d_coef": 5.0}, **settings).train(15)
    ours = Run(lion_torch.Prodigy, decay="l2", fused=False)
    for param, own in zip(ours.params, theirs.params, strict=True):
        param.data.copy_(own)
    ours.optimizer.load_state_dict(copy.deepcopy(theirs.optimizer.state_dict()))
    assert (ours.d, ours.optimizer.param_groups[0]["decay"]) == (theirs.d, "decoupled")
    assert_alike(ours.train(), theirs.train())


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {}),
        (torch.float16, {"slot_dtype": "float16"}),
        (torch.float32, {"slot_dtype": "int8"}),
    ],
    ids=str,
)
def test_d_grows_as_in_float64(dtype, settings):
    """The first steps are too small to show in a 16-bit weight."""
    exact, run = (
        Run(lion_torch.Prodigy, x, {"lr": 0.0}, fused=False, **own).train(12)
        for x, own in ((torch.float64, {}), (dtype, settings))
    )
    assert run.d == pytest.approx(exact.d, rel=0.05)
    assert exact.d > 0.01
    start = Run(lion_torch.Prodigy, dtype).params[0]
    assert torch.equal(run.optimizer.state[run.params[0]]["p0"], start)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"slice_p": 11}, "depends on their layout"),
        ({"fsdp_in_use": True}, "finds the shards"),
        ({"slot_dtype": {"s": "float16"}}, "would round Prodigy's slots to 0"),
        ({"slot_dtype": {"p0": "int8"}}, "p0"),
    ],
    ids=str,
)
def test_what_it_cannot_do_is_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        Run(lion_torch.Prodigy, **settings)


def test_their_sliced_state_is_refused():
    saved = Run(prodigyopt.Prodigy, slice_p=3).train(2).optimizer.state_dict()
    with pytest.raises(ValueError, match="slice_p=3"):
        Run(lion_torch.Prodigy).optimizer.load_state_dict(saved)
