"""A sparse gradient costs only its rows, where that gives the values of its dense form."""

import copy
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lion_core
import lion_torch
from lion_torch import optim

from .support import MODES, frozen

ROWS, WIDTH = 300, 11
SCHEDULE = lion_core.Schedule("cosine", 9, warmup_steps=2, start=0.5)
LOCAL = [
    lion_core.SGD(lr=0.1, maximize=True),
    lion_core.Adagrad(like="torch", lr_decay=0.1, schedule=SCHEDULE, clip=lion_core.Clip(value=1)),
]
OTHERS = [
    lion_core.SGD(lr=0.1, momentum=0.5),
    lion_core.SGD(lr=0.1, weight_decay=0.1),
    lion_core.SGD(lr=0.1, clip=lion_core.Clip(global_norm=1)),
    lion_core.Adagrad(like="torch", eps=0),  # An untouched row is 0/0.
]


def sparse(ids, dtype=torch.float32, shape=(ROWS, WIDTH)):
    ids = torch.as_tensor(ids, dtype=torch.long)
    ids = ids if ids.ndim > 1 else ids[None]
    values = torch.randn(ids.shape[1], *shape[len(ids) :], dtype=dtype)
    return torch.sparse_coo_tensor(ids, values, shape, check_invariants=False)


def gradients(dtype):
    """Repeats, none, no repeats, single elements, and a dense one in between."""
    torch.manual_seed(0)
    yield sparse([7, 2, 7, 7, 299], dtype)
    yield sparse(torch.randperm(ROWS)[:17], dtype)
    yield sparse([], dtype)
    yield sparse([[4, 4, 9, 4], [0, 1, 1, 0]], dtype)
    yield torch.randn(ROWS, WIDTH, dtype=dtype)
    yield sparse(torch.randint(9, (200,)), dtype)
    yield None
    yield sparse([3, 1], dtype).coalesce()


def compare_with_dense(build, dtype=torch.float32, table=None):
    table = torch.randn(ROWS, WIDTH, dtype=dtype) if table is None else table
    lists = [copy.deepcopy([torch.ones(3, dtype=dtype), table]) for _ in range(2)]
    ours, dense = map(build, lists)
    for grad in gradients(dtype):
        lists[0][1].grad, lists[1][1].grad = grad, None if grad is None else grad.to_dense()
        for optimizer, params in zip((ours, dense), lists, strict=True):
            params[0].grad = torch.ones(3, dtype=dtype)
            optimizer.step()
        states = [x.state_dict()["state"] for x in (ours, dense)]
        torch.testing.assert_close(*lists, rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.sampled
@pytest.mark.parametrize("rule", LOCAL, ids=lambda rule: rule._name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex128], ids=str)
@pytest.mark.parametrize("mode", ["fused", "foreach"])
def test_the_values_are_those_of_the_dense_gradient(rule, dtype, mode):
    compare_with_dense(lambda params: lion_torch.from_rule(rule, params, **MODES[mode]), dtype)


@pytest.mark.sampled
@pytest.mark.parametrize("rule", LOCAL, ids=lambda rule: rule._name)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("mode", ["fused", "foreach"])
def test_so_they_are_with_stochastic_rounding(rule, dtype, mode):
    rule = rule.replace(kahan=False, slot_dtype=dtype)
    build = partial(lion_torch.from_rule, rule, **MODES[mode])
    compare_with_dense(build, getattr(torch, dtype))


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad])
def test_so_they_are_for_a_drop_in_in_16_bits(kind):
    compare_with_dense(kind, torch.bfloat16)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)
@pytest.mark.parametrize("shape", [(ROWS,), (ROWS, 3, 4)], ids=str)
def test_the_kernel_sums_repeats_as_torch_does(dtype, shape):
    """Enough entries for torch to take threads, of every size, with some that are not finite."""
    torch.manual_seed(0)
    grad = sparse(torch.randint(ROWS, (40_000,)), dtype, shape)
    values = grad._values().view(-1)
    values *= torch.tensor(2.0) ** torch.randint(-26, 9, values.shape)
    values[:3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    table = torch.zeros(shape, dtype=dtype)
    table.grad = grad
    optim.SGD([table], lr=1, maximize=True).step()
    torch.testing.assert_close(table, grad.to_dense(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rule", OTHERS)
def test_so_they_are_where_every_row_changes(rule):
    compare_with_dense(lambda params: lion_torch.from_rule(rule, params))


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad])
def test_so_they_are_with_torchs_state_and_any_strides(kind):
    compare_with_dense(kind)
    compare_with_dense(kind, table=torch.randn(WIDTH, ROWS).T)


class Largest(TorchDispatchMode):
    """The most elements in a dense tensor that an operation has made."""

    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not (op.is_view or op._schema.is_mutable):
            made = [x for x in tree_leaves(result) if torch.is_tensor(x) and not x.is_sparse]
            self.size = max([self.size, *map(torch.numel, made)])
        return result


@pytest.mark.parametrize(
    ("build", "is_local"),
    [
        (optim.SGD, True),
        (optim.Adagrad, True),
        (lion_torch.Adagrad, True),
        (lambda params: lion_torch.SGD(params, foreach=False), True),
        (lambda params: lion_torch.SGD(params, weight_decay=0.1, no_decay=["table"]), True),
        (lambda params: lion_torch.SGD(params, weight_decay=0.1), False),
    ],
)
def test_nothing_of_the_tables_size_is_made(build, is_local):
    table = torch.ones(ROWS, WIDTH)
    optimizer = build([("table", table)])
    table.grad = sparse([1, 5, 1])
    optimizer.step()
    with Largest() as largest:
        optimizer.step()
    assert (largest.size < ROWS) == is_local


@pytest.mark.parametrize("ids", [[1, -1], [1, ROWS], [[1], [WIDTH]]])
@pytest.mark.parametrize("mode", ["fused", "foreach"])
def test_an_index_outside_the_table_changes_nothing(ids, mode):
    params = [torch.ones(2), torch.ones(ROWS, WIDTH)]
    optimizer = lion_torch.Adagrad(params, **MODES[mode])
    params[0].grad, params[1].grad = torch.ones(2), sparse([1])
    optimizer.step()
    params[1].grad, before = sparse(ids), frozen(optimizer)
    with pytest.raises(ValueError, match=r"has an index outside of \(300, 11\)"):
        optimizer.step()
    assert frozen(optimizer) == before


def test_edits_between_steps_are_seen():
    edits = [
        lambda table, state, group: None,
        lambda table, state, group: setattr(table, "data", table.data * 2),
        lambda table, state, group: state.update(sum=state["sum"] + 1),
        lambda table, state, group: state.pop("sum"),
        lambda table, state, group: state["step"].fill_(50),
        lambda table, state, group: state.clear(),
        lambda table, state, group: group.update(lr=0.5, eps=0.25),
        lambda table, state, group: group.update(weight_decay=0.5),
    ]
    tables = [torch.ones(ROWS, WIDTH) for _ in range(2)]
    optimizers = [lion_torch.Adagrad([table], lr_decay=0.5) for table in tables]
    for edit in edits:
        tables[0].grad = sparse([1, 5, 1])
        tables[1].grad = tables[0].grad.to_dense()
        for table, optimizer in zip(tables, optimizers, strict=True):
            edit(table, optimizer.state[table], optimizer.param_groups[0])
            optimizer.step()
        assert torch.equal(*tables)


def test_state_that_is_put_away_is_freed():
    table = torch.ones(ROWS, WIDTH)
    table.grad, optimizer = sparse([1]), optim.Adagrad([table])
    optimizer.step()
    slot = weakref.ref(optimizer.state.pop(table)["sum"])
    assert slot() is None


def test_a_freed_table_is_refused():
    table = torch.ones(ROWS, WIDTH)
    table.grad, optimizer = sparse([1]), optim.SGD([table])
    optimizer.step()
    table.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been freed"):
        optimizer.step()


def test_autograd_sees_the_write():
    table = torch.ones(ROWS, WIDTH, requires_grad=True)
    table.grad, loss = sparse([1]), table.square().sum()
    optim.SGD([table]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_table_steps_on_any_thread():
    table = torch.zeros(ROWS, WIDTH)
    table.grad, optimizer = torch.ones(ROWS, WIDTH).to_sparse(1), optim.SGD([table], lr=1)
    optimizer.step()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(optimizer.step).result()
    assert table.eq(-2).all()
