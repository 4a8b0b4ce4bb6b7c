"""Memory that is shared, gone, or only pretended."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import lion_core
import lion_torch

from .support import MODES, Twin, frozen

pytestmark = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)

SHARED = {
    "the same": lambda x: (x[:], x[:]),
    "later first": lambda x: (x[3:], x[:]),
    "with gaps": lambda x: (x[::2], x[::3]),
    "past its size": lambda x: (x[::4], x[4:]),
    "transposed": lambda x: (x.view(3, 4).T, x[:]),
    "a chain": lambda x: (x[8:], x[:5], x[4:9]),
}


def values():
    return torch.arange(1.0, 13)


@pytest.mark.parametrize("views", SHARED.values(), ids=SHARED)
@pytest.mark.parametrize("grouped", [False, True], ids=["one group", "a group each"])
@pytest.mark.parametrize("kind", [lion_core.SGD, lion_core.Lamb])
def test_parameters_that_share_memory_are_updated_in_their_order(kind, grouped, views, mode):
    rule, memory, expected = kind(lr=0.25, weight_decay=0.5), values(), values()
    params = [view.requires_grad_() for view in views(memory)]
    groups = [{"params": [param]} for param in params] if grouped else params
    optimizer = lion_torch.from_rule(rule, groups, **mode)
    states = [rule.init(view.numpy()) for view in views(expected)]
    for _ in range(2):
        for at, view in enumerate(views(expected)):
            params[at].grad = torch.full_like(params[at], 1.0 - 3 * at)
            new, states[at] = rule.step(view.numpy(), params[at].grad.numpy(), states[at])
            view.copy_(torch.from_numpy(new))
        optimizer.step()
    assert torch.equal(memory, expected)


def test_so_they_are_if_their_gradients_come_and_go(mode):
    memory = torch.zeros(3)
    params = [memory[:].requires_grad_() for _ in range(3)]
    optimizer, expected = lion_torch.SGD(params, lr=0.5, weight_decay=1, **mode), 0
    for present in ([0, 0, 1], [0, 1, 0], [1, 1, 1], [1, 0, 1], [1, 1, 1]):
        for at, param in enumerate(params):
            param.grad = torch.full((3,), at + 1.0) if present[at] else None
            expected = (expected - at - 1) / 2 if present[at] else expected
        optimizer.step()
        assert memory.tolist() == [expected] * 3


def test_parameters_that_come_to_share_memory(mode):
    a, b = params = [torch.ones(3, requires_grad=True) for _ in range(2)]
    a.grad, b.grad = torch.ones(3), 2 * torch.ones(3)
    optimizer = lion_torch.Lamb(params, lr=0.5, eps=0, **mode)  # It halves them.
    optimizer.step()
    b.data = a.data
    optimizer.step()
    assert a.tolist() == pytest.approx([0.125] * 3)


@pytest.mark.parametrize("size", [0, 12], ids=["freed", "shrunk"])
@pytest.mark.parametrize("view", [slice(4), slice(4, None), slice(None, None, 2)], ids=str)
@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("which", ["the data", "the gradient", "slot 'exp_avg'"])
def test_memory_that_is_gone_is_refused_before_any_group_moves(which, steps, view, size, mode):
    tensors = {name: torch.ones(8)[view] for name in ("the data", "the gradient", "slot 'exp_avg'")}
    first, last = torch.ones(4, requires_grad=True), tensors["the data"].requires_grad_()
    first.grad, last.grad = torch.ones(4), tensors["the gradient"]
    groups = [{"params": [("first", first)]}, {"params": [("last", last)]}]
    optimizer = lion_torch.Lion(groups, lr=0.25, **mode)
    optimizer.state[last]["exp_avg"] = tensors["slot 'exp_avg'"]
    for _ in range(steps):
        optimizer.step()
    tensors[which].untyped_storage().resize_(size)
    try:  # A report that prints such a tensor would crash.
        with pytest.raises(ValueError, match=f"storage of {which} of 'last' has been freed"):
            optimizer.step()
        if which != "the gradient":
            with pytest.raises(ValueError, match="has been freed"):
                lion_torch.snapshot(optimizer, {"first": first, "last": last})
    finally:
        tensors[which].untyped_storage().resize_(32)
    assert first.tolist() == [1 - 0.25 * steps] * 4


def test_a_step_on_fake_tensors_leaves_nothing_fake_behind(mode):
    rule = lion_core.Lamb(lr=0.0173, eps=0.0191, clip=lion_core.Clip(global_norm=0.77))
    twin = Twin(rule, **mode)
    with FakeTensorMode():
        params = [torch.ones(3, requires_grad=True) for _ in range(2)]
        for param in params:
            param.grad = torch.ones(3)
        optimizer = lion_torch.from_rule(rule, params, foreach=mode.get("foreach"))
        optimizer.step()
        optimizer.step()
    assert optimizer.state[params[1]]["step"] == 2
    twin.run(2)


def test_a_fake_step_on_real_tensors_is_refused(mode):
    twin = Twin(lion_core.Lion(), **mode)
    twin.run()
    before = frozen(twin.optimizer)
    refusal = pytest.raises(RuntimeError, match="fake tensor mode cannot update real")
    with refusal, FakeTensorMode(allow_non_fake_inputs=True):
        twin.optimizer.step()
    assert frozen(twin.optimizer) == before
    twin.run()


def test_a_step_in_inference_mode_then_an_ordinary_one(mode):
    twin = Twin(lion_core.NAdam(), **mode)
    twin.run()
    with torch.inference_mode():
        twin.run()
    twin.run()


SPARSE = {
    "repeated rows": lambda: torch.sparse_coo_tensor([[2, 0, 2]], torch.ones(3, 2), (3, 2)),
    "expanded values": lambda: torch.sparse_coo_tensor([[1]], torch.ones(1).expand(1, 2), (3, 2)),
    "transposed": lambda: torch.eye(2, 3).to_sparse().t(),
    "no entries": lambda: torch.zeros(3, 2, layout=torch.sparse_coo),
}


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("sparse", SPARSE.values(), ids=SPARSE)
def test_sparse_gradients_between_dense_ones(sparse, mode):
    results = []
    for optimizer in (lion_torch.SGD, torch.optim.SGD):
        param = torch.ones(3, 2, requires_grad=True)
        step = optimizer([param], lr=0.5, **mode if optimizer is lion_torch.SGD else {}).step
        for param.grad in (sparse(), torch.ones(3, 2), sparse()):
            step()
        results.append(param)
    assert torch.equal(*results)
