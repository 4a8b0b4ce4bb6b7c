"""Every execution mode reaches the reference's values."""

import numpy as np
import pytest
import torch

import lion_core
import lion_torch
from tests.support.identical import assert_identical

from .support import ADAMW, LAMB, MODES, RULES, SHAPES, Twin, arrays, rule_name, to_numpy, to_torch

LION = lion_core.Lion(lr=0.01, weight_decay=0.1)

pytestmark = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@pytest.mark.parametrize("rule", RULES, ids=rule_name)
def test_rules(rule, mode):
    Twin(rule, **mode).run(10)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16", "complex64", "complex128"])
@pytest.mark.parametrize("rule", [LION, LAMB], ids=rule_name)
def test_dtypes(rule, dtype, mode):
    Twin(rule, dtype, **mode).run(4)


def test_mixed_dtypes_in_a_group_share_one_global_norm(mode):
    dtypes = dict(zip(SHAPES, ["bfloat16", "float64", "float32", "float16"], strict=True))
    Twin(LAMB, dtypes, **mode).run(4)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("rule", [LION, LION.replace(kahan=False), ADAMW], ids=rule_name)
def test_any_bit_pattern(rule, dtype, mode):
    random = np.random.default_rng(0)

    def noise():
        return {"x": np.frombuffer(random.bytes(40_004), dtype).copy()}

    twin = Twin(rule, start=noise(), **mode)
    for _ in range(3):
        twin.feed(noise())
        twin.optimizer.step()
        twin.check()


@pytest.mark.sampled
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_tensors_of_many_chunks_on_any_number_of_threads(threads, mode):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        Twin(LAMB, shapes={"weight": (701, 953), "bias": (3,), "other": (17,)}, **mode).run(2)
    finally:
        torch.set_num_threads(before)


VIEWS = {
    "transposed": lambda x: x.transpose(1, 3),
    "sliced": lambda x: x[:, 1:, ::2],
    "channels-last": lambda x: x.permute(0, 3, 1, 2),
    "offset": lambda x: x[1:],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("same_strides", [False, True])
def test_strides(view, same_strides, mode):
    memory = to_torch(arrays(0, shapes={"x": (2, 4, 5, 4)})["x"])
    expected_memory = memory.clone()
    param = view(memory).requires_grad_()
    rule = lion_core.Lamb(lr=0.01, weight_decay=0.1)
    optimizer = lion_torch.from_rule(rule, [param], **mode)
    expected = to_numpy(param)
    state = rule.init(expected)
    for step in range(1, 4):
        grad = arrays(step, shapes={"x": param.shape})["x"]
        param.grad = to_torch(grad)
        if same_strides:
            param.grad = view(torch.empty_like(memory)).copy_(param.grad)
        optimizer.step()
        expected, state = rule.step(expected, grad, state)
    view(expected_memory).copy_(to_torch(expected))
    assert torch.equal(memory, expected_memory)


def test_lazily_conjugated_and_expanded_gradients(mode):
    twin = Twin(LION, "complex64", {"x": (40,), "y": (40,)}, **mode)
    twin.run()
    grad = arrays(5, "complex64", {"x": (40,)})["x"]
    twin.feed({"x": grad, "y": np.full(40, 3 + 4j, np.complex64)})
    twin.params["x"].grad = to_torch(grad.conj()).conj()
    twin.params["y"].grad = torch.tensor(3 + 4j).expand(40)
    twin.optimizer.step()
    twin.check()


def test_gradient_of_another_precision(mode):
    twin = Twin(LION, "bfloat16", **mode)
    for param in twin.params.values():
        param.grad_dtype = torch.float32
    twin.feed(arrays(1))
    twin.optimizer.step()
    twin.check()


def test_none_gradient_leaves_tensor_and_slots_alone(mode):
    twin = Twin(LION, **mode)
    for step, skipped in enumerate(["weight", "bias", None, "weight"]):
        twin.feed({name: None if name == skipped else g for name, g in arrays(step + 1).items()})
        twin.optimizer.step()
        twin.check()


def test_bias_correction_counts_each_tensors_own_steps(mode):
    rule = lion_core.AdamW(lr=0.01)
    early, late = (Twin(rule, shapes={"x": (20,)}) for _ in range(2))
    optimizer = lion_torch.from_rule(rule, [early.params["x"], late.params["x"]], **mode)
    for step in range(5):
        early.feed()
        if step >= 2:
            late.feed()
        optimizer.step()
    early.check()
    late.check()


def test_sparse_gradients_equal_their_dense_form(mode):
    rule = lion_core.Adagrad(initial_accumulator_value=0, clip=lion_core.Clip(value=5))
    param = torch.zeros(3, requires_grad=True)
    optimizer = lion_torch.from_rule(rule, [param], **mode)
    param.grad = torch.sparse_coo_tensor(
        [[0, 0, 2, 2]], [1.0, 2, 4, 4], (3,), check_invariants=True
    )
    optimizer.step()
    assert optimizer.state[param]["sum"].tolist() == [9, 0, 25]


def test_sparse_and_dense_embeddings_train_alike(mode):
    weights = []
    for sparse in (False, True):
        torch.manual_seed(0)
        table = torch.nn.Embedding(9, 4, sparse=sparse)
        optimizer = lion_torch.Lamb(table.parameters(), weight_decay=0.1, **mode)
        for ids in ([1, 1, 3], [2, 3, 3], [0]):
            optimizer.zero_grad()
            table(torch.tensor(ids)).square().sum().backward()
            optimizer.step()
        weights.append(table.weight)
    assert torch.equal(*weights)


def test_gradients_are_not_changed(mode):
    twin = Twin(LAMB.replace(maximize=True), **mode)
    twin.run()
    for name, grad in arrays(1).items():
        assert_identical(to_numpy(twin.params[name].grad), grad)


def test_autograd_notices_the_write(mode):
    twin = Twin(LION, **mode)
    loss = twin.params["weight"].square().sum()
    twin.run()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_replaced_memory_is_followed(mode):
    twin = Twin(LION, shapes={"x": (6, 6)}, **mode)
    param = twin.params["x"]
    twin.run(2)
    param.data = param.data.clone()
    twin.run()
    param.data = param.data.T.contiguous().T  # The same values in another order.
    twin.run()
    state = twin.optimizer.state[param]
    state["exp_avg"] = state["exp_avg"].T.contiguous().T
    twin.run(2)


def test_the_processors_own_flushing_changes_nothing(mode):
    twin = Twin(LION, **mode)
    twin.feed({name: np.asarray(g * np.float32(3e-37)) for name, g in arrays(1).items()})
    torch.set_flush_denormal(True)
    try:
        twin.optimizer.step()
    finally:
        torch.set_flush_denormal(False)
    twin.check()
