"""Wrappers that replace the parameters, imitated in one process. `deepspeed_ranks` has one."""

from functools import partial

import pytest
import torch
from torch import nn

import lion_core
import lion_torch
from lion_torch import optim
from lion_torch._optim import cohort

from .support import NEED_WHOLE_TENSORS, RECIPE, frozen

pytestmark = pytest.mark.filterwarnings("error:torch.optim")
LAMB = partial(lion_torch.Lamb, weight_decay=0.1, no_decay=lion_core.NoDecay(max_rank=1))


def named():
    torch.manual_seed(0)
    return list(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8)).named_parameters())


def flat(params):
    return torch.cat([param.detach().flatten() for param in params])


def feed(params):
    for param in params:
        param.grad = param.detach().sin()


def step(optimizer):
    for group in optimizer.param_groups:
        feed(group["params"])
    optimizer.step()


def flatten_in_place(params):
    for param in params:
        param.data = param.data.flatten()
    return params


CUTS = {
    "joined": lambda params: [nn.Parameter(flat(params))],
    "a rank's half": lambda params: [flat(params).chunk(2)[1]],
    "each flat": lambda params: [param.detach().flatten() for param in params],
    "in place": flatten_in_place,
    "rows": lambda params: [param.detach().chunk(2)[0] for param in params],
}


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
@pytest.mark.parametrize(("build", "need"), NEED_WHOLE_TENSORS.values(), ids=NEED_WHOLE_TENSORS)
def test_what_needs_whole_tensors_is_refused(build, need, cut):
    optimizer = build(named())
    for group in optimizer.param_groups:
        group["params"] = cut(group["params"]) if group["params"] else []
    before = frozen(optimizer)
    with pytest.raises(ValueError, match=f"flat tensors or pieces, but .* needs .*{need}"):
        step(optimizer)
    assert frozen(optimizer) == before


def test_a_piece_may_have_the_shape_of_a_parameter_and_outlast_a_load():
    biases = [nn.Parameter(torch.ones(8)) for _ in range(2)]
    optimizer = lion_torch.Lamb(biases)
    optimizer.param_groups[0]["params"] = [flat(biases)[:8]]
    optimizer.load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="flat tensors or pieces"):
        step(optimizer)


def one_group_at_a_time(optimizer, pieces):
    """As ZeRO-1 and ZeRO-2 do."""
    groups = optimizer.param_groups
    for group, own in zip(groups, pieces, strict=True):
        group["params"], optimizer.param_groups = own, [group]
        step(optimizer)
    optimizer.param_groups = groups


def one_piece_at_a_time(optimizer, pieces):
    """As ZeRO-3 does."""
    for group in optimizer.param_groups:
        group["params"] = []
    for group, own in zip(optimizer.param_groups, pieces, strict=True):
        for piece in own:
            group["params"] = [piece]
            step(optimizer)
        group["params"] = []


in_turns = pytest.mark.parametrize("in_turns", [one_group_at_a_time, one_piece_at_a_time])


def in_two_groups(build, dtype=torch.float32, **second):
    params = [nn.Parameter(param.detach().to(dtype)) for _, param in named()]
    optimizer = build([{"params": params[:2]}, {"params": params[2:], "lr": 0.02, **second}])
    return optimizer, [list(flat(x["params"]).chunk(3)) for x in optimizer.param_groups]


@in_turns
@pytest.mark.parametrize(
    "build",
    [
        partial(lion_torch.AdamW, kahan=False, slot_dtype="bfloat16"),
        partial(lion_torch.NAdam, capturable=True),
        partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    ],
    ids=["AdamW", "capturable", "drop-in"],
)
def test_an_elementwise_rule_counts_once_a_step_and_plans_once(build, in_turns, monkeypatch):
    build = partial(build, schedule=RECIPE["schedule"])
    (whole, _), (optimizer, pieces) = (in_two_groups(build, torch.bfloat16) for _ in range(2))
    for _ in range(5):
        step(whole)
    for at in range(5):
        in_turns(optimizer, pieces)
        if at == 1:
            monkeypatch.delattr(cohort, "plan")
    for group, own in zip(whole.param_groups, pieces, strict=True):
        assert torch.equal(flat(own), flat(group["params"]))
    assert [group["updates"] for group in optimizer.param_groups] == [5, 5]


@in_turns
def test_a_later_group_is_refused_before_the_first_has_stepped(in_turns):
    optimizer, pieces = in_two_groups(lion_torch.Lion, caution=True)
    before = flat(pieces[0])
    with pytest.raises(ValueError, match="needs a norm or mean"):
        in_turns(optimizer, pieces)
    assert torch.equal(flat(pieces[0]), before)


@in_turns
@pytest.mark.parametrize("first", [lion_core.Lion(), lion_core.Muon()], ids=["Lion", "Muon"])
def test_a_partitions_parts_keep_their_pieces(first, in_turns, monkeypatch):
    """The matrices come last, so Muon must be refused before its turn."""
    parts = [lion_core.Part(lion_core.AdamW(), max_rank=1), first]
    rule = lion_core.Partition(parts, schedule=RECIPE["schedule"])
    whole, optimizer = (lion_torch.from_rule(rule, named()) for _ in range(2))
    pieces = [list(flat(group["params"]).chunk(2)) for group in optimizer.param_groups]
    if isinstance(first, lion_core.Muon):
        with pytest.raises(ValueError, match="this Muon needs each tensor's own name and axes"):
            in_turns(optimizer, pieces)
    else:
        for at in range(4):
            step(whole)
            in_turns(optimizer, pieces)
            if at == 1:
                monkeypatch.delattr(cohort, "plan")
    for group, own in zip(whole.param_groups, pieces, strict=True):
        assert torch.equal(flat(own), flat(group["params"]))


def test_a_piece_of_zeros_at_the_start_of_a_warmup_is_no_dummy_step():
    optimizer = lion_torch.AdamW([nn.Parameter(torch.zeros(2, 2))], lr=0.0)
    optimizer.param_groups[0]["params"] = [piece := torch.zeros(2)]
    step(optimizer)
    assert optimizer.state[piece]["step"] == 1


def test_pieces_that_are_made_anew_still_count():
    optimizer = lion_torch.SGD(params := [param for _, param in named()])
    for _ in range(3):
        optimizer.state.clear()
        optimizer.param_groups[0]["params"] = [flat(params)]
        step(optimizer)
    assert optimizer.param_groups[0]["updates"] == 3


def resized(params, rows):
    return [nn.Parameter(torch.cat([x, x]).detach()[:rows]) for x in params]


HONEST = {
    "master copies": lambda params: [param.detach().double() for param in params],
    "reordered": lambda params: params[::-1],
    "only the vectors": lambda params: params[1::2],
    "one more": lambda params: [*params, nn.Parameter(torch.ones(3))],
    "grown": partial(resized, rows=9),
    "pruned": partial(resized, rows=5),
    "a pruned vector": lambda params: [*params[:3], *resized(params[3:], 5)],
}


@pytest.mark.parametrize("change", HONEST.values(), ids=HONEST)
def test_whole_tensors_may_replace_the_parameters(change):
    optimizer = LAMB(params := [param for _, param in named()])
    optimizer.param_groups[0]["params"] = change(params)
    expected = LAMB(change([param for _, param in named()]))
    for each in (optimizer, expected):
        step(each)
    assert frozen(optimizer) == frozen(expected)


def test_master_copies_may_leave_out_a_frozen_matrix():
    matrix, vector = nn.Parameter(torch.ones(2, 2), False), nn.Parameter(torch.ones(2))
    optimizer = LAMB([matrix, vector])
    optimizer.param_groups[0]["params"] = [master := vector.detach().clone()]
    step(optimizer)
    assert master.lt(1).all()


def test_parameters_can_still_be_swapped():
    optimizer = LAMB([param := nn.Parameter(torch.ones(2))])
    step(optimizer)
    torch.utils.swap_tensors(param, nn.Parameter(torch.full((2,), 2.0)))
    step(optimizer)
    assert param.gt(1).logical_and(param < 2).all()
