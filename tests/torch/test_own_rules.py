"""A user's rule is an optimizer like ours, and so are its small slots."""

import copy
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lion_core
import lion_torch
from lion_core import extend as ex
from lion_core._frontend import reads_shapes
from lion_porting.trace.reading import Trace
from tests.support.own_rules import OWN_RULES, NovoGrad, RowsAndColumns, Signum

from .support import MODES, NADAM, RECIPE, Twin, arrays, rule_name, through_a_file, to_torch


class Adam(ex.Rule, name="tests.torch.Adam"):
    """Names that mean something else in our rules, slots that swap, and one that starts afresh."""

    momentum: float = -0.5
    caution: str = "high"
    name: str = "mine"
    gains: tuple[float, ...] = (1.0, 2.0, 3.0)
    slots = {
        "a": ex.Slot(1.0),
        "b": ex.Slot(),
        "x": ex.Slot(3.0, axes=()),
        "y": ex.Slot(axes=()),
        "t": ex.Slot(axes=()),
        "row": ex.Slot(axes=(0,)),
    }

    def update(self, p, g, s):
        s.a, s.b, s.x, s.y, s.t = s.b, s.a + g, s.y, s.x, s.step
        s.row = s.row * s.x + self.momentum
        return self.lr * (self.momentum * s.a + self.gains[2] * s.row * s.y)


def scrambled(rule, dtype="float32", **mode):
    twin = Twin(rule, dtype, **mode)
    twin.run()
    twin.scramble_small_slots()
    twin.run()
    return twin


@pytest.mark.sampled
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("rule", [*OWN_RULES, Adam(), NovoGrad(**RECIPE)], ids=rule_name)
def test_values(rule, mode):
    for dtype in ["float32", "float64", "bfloat16"] + ["complex64"] * (not reads_shapes(rule)):
        scrambled(rule, dtype, **mode).run()


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_axes_are_the_parameters_whatever_its_strides(mode):
    twin = scrambled(RowsAndColumns(), "float16", **mode)
    twin.params["weight"].data = twin.params["weight"].data.T.contiguous().T
    twin.run(2)


class Waits(ex.Rule, name="tests.torch.Waits"):
    slots = {"m": ex.Slot()}

    def update(self, p, g, s):
        s.m = ex.where(s.step == 1, 0.5, g)
        return -ex.norm(s.m) * s.m


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_a_scalar_that_is_chosen_for_a_tensor_counts_for_each_element(mode):
    params = [torch.zeros(size, requires_grad=True) for size in (4, 16)]
    for param in params:
        param.grad = torch.ones_like(param)
    lion_torch.from_rule(Waits(), params, **mode).step()
    assert [param.tolist() for param in params] == [[-0.5] * 4, [-1.0] * 16]


def rebuilt(twin):
    old = twin.optimizer
    twin.optimizer = type(old)(twin.params.items(), **old.defaults)
    return old


def by_state_dict(twin):
    saved = through_a_file(rebuilt(twin).state_dict())
    twin.optimizer.load_state_dict(saved)


def by_snapshot(twin):
    snap = lion_torch.snapshot(rebuilt(twin), twin.params)
    assert snap.rule == twin.rule
    lion_torch.restore(snap, twin.optimizer, twin.params)


def by_deepcopy(twin):
    twin.params, twin.optimizer = copy.deepcopy((twin.params, twin.optimizer))


def by_pickle(twin):
    twin.params, twin.optimizer = pickle.loads(pickle.dumps((twin.params, twin.optimizer)))


@pytest.mark.sampled
@pytest.mark.parametrize("move", [by_state_dict, by_snapshot, by_deepcopy, by_pickle])
@pytest.mark.parametrize("rule", [*OWN_RULES, Adam(), NADAM], ids=rule_name)
def test_a_run_goes_on(rule, move):
    twin = scrambled(rule, "bfloat16")
    move(twin)
    twin.run(2)


def test_groups_and_schedulers():
    first, second = (Twin(NovoGrad(betas=(0.9, b2)), shapes={"x": (5,)}) for b2 in (0.25, 0.5))
    groups = [
        {"params": [first.params["x"]]},
        {"params": [second.params["x"]], "betas": (0.9, 0.5)},
    ]
    first.optimizer = second.optimizer = lion_torch.from_rule(NovoGrad(), groups)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(first.optimizer, 0.1, 10)
    for _ in range(3):
        for twin, group, b2 in zip((first, second), groups, (0.25, 0.5), strict=True):
            twin.rule = NovoGrad(group["lr"], (group["betas"][0], b2))
            twin.feed()
        first.optimizer.step()
        scheduler.step()
    first.check()
    second.check()


def test_a_class_that_is_defined_again_has_its_new_formula():
    for gain in (1.0, 2.0):

        class Cell(ex.Rule, name="tests.torch.Cell"):
            def update(self, p, g, s, gain=gain):
                return -gain * g

        Twin(Cell()).run()


@pytest.mark.parametrize("name", ["params", "fused", "updates", "max_lr"])
def test_a_setting_named_like_a_groups_key_is_refused(name):
    kind = type("Clash", (Signum,), {"__annotations__": {name: float}, name: 1.0})
    with pytest.raises(TypeError, match=f"has a setting '{name}', but that name has another"):
        Twin(kind())


def test_what_does_not_fit_is_refused():
    twin = scrambled(NovoGrad())
    with pytest.raises(TypeError, match="NovoGrad takes no argument 'beta'"):
        type(twin.optimizer)(twin.params.items(), beta=0.5)
    with pytest.raises(ValueError, match=r"belongs to tests\.NovoGrad, not to tests\.Signum"):
        Twin(Signum()).optimizer.load_state_dict(twin.optimizer.state_dict())
    twin.optimizer.state[twin.params["bias"]]["v"] = torch.ones(37)
    for use in (twin.optimizer.step, lambda: by_state_dict(twin)):
        with pytest.raises(ValueError, match=r"slot 'v' of 'bias' has shape \(37,\), not \(\)"):
            use()


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **(kwargs or {}))


def test_scalar_slots_take_no_operation_for_each_tensor():
    counts = []
    for tensors in (2, 20):
        twin = scrambled(lion_core.NAdam(), shapes={str(at): (3,) for at in range(tensors)})
        with Operations() as operations:
            twin.optimizer.step()  # Under a new mode it plans anew.
            operations.count = 0
            twin.optimizer.step()
        counts.append(operations.count)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("rule", [NovoGrad(), Adam()], ids=rule_name)
def test_small_slots_are_never_read_on_the_host(rule):
    param = torch.ones(3, 2, device="meta", requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = lion_torch.from_rule(rule, [param])
    optimizer.step()
    assert all(optimizer.state[param][name].is_meta for name in rule.slots)


def test_a_trace_holds_the_rule(tmp_path):
    twin = scrambled(RowsAndColumns())
    with lion_torch.record(twin.optimizer, tmp_path, twin.params):
        twin.run(2)
    assert [each.step.entries["bias"].rule for each in Trace(tmp_path)] == [twin.rule] * 2


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["NAdam", "Adamax", "Adadelta", "RAdam"])
def test_a_stock_optimizers_snapshot_goes_to_ours_and_back(name, dtype, tmp_path):
    def trained(libraries):
        params = {key: to_torch(x).requires_grad_() for key, x in arrays(0, dtype).items()}
        snap = None
        for turn, library in enumerate(libraries):
            like = {"like": "torch"} if library is lion_torch else {}
            optimizer = getattr(library, name)(params.items(), weight_decay=0.1, **like)
            if snap:
                lion_torch.restore(snap, optimizer, params)
            with lion_torch.record(optimizer, tmp_path, params, overwrite=True):
                for step in range(3):
                    for key, grad in arrays(3 * turn + step + 1, dtype).items():
                        params[key].grad = to_torch(grad)
                    optimizer.step()
            snap = lion_torch.snapshot(optimizer, params)
            assert next(iter(Trace(tmp_path))).step.entries["bias"].rule == snap.rule
        return params

    torch.testing.assert_close(
        trained([torch.optim, lion_torch, torch.optim]), trained([lion_torch] * 3)
    )
