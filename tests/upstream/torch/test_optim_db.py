"""`lion_torch.optim` beside torch.optim, on all that the installed `optim_db` holds for a CPU.

torch ships that table of inputs, errors and schedulers, but not the tests that read it. Importing
it freezes the flags of `torch.backends`, so this file needs a process of its own.
"""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch.testing._internal import common_optimizers as upstream

from lion_torch import optim
from tests.support.rules import BUILT_IN
from tests.torch.support import through_a_file

# No case may pass because torch's step has served it, but for those that expect this.
pytestmark = pytest.mark.filterwarnings("error:torch.optim")

SHARED = [info for info in upstream.optim_db if getattr(optim, info.name) is not info.optim_cls]

#: The cases that fail, by their test and a phrase in their name: how that shows, and why.
FAILURES = {
    (test, "Muon|"): (AssertionError, "rounding: torch's iteration rounds more often than ours")
    for test in ("values", "both ways", "old state", "schedulers")
}


def cases(test, inputs_of):
    """A listed failure must still be one, and must still show in the same way."""
    found = []
    for info in SHARED:
        for label, value in inputs_of(info):
            name = f"{info.name}|{label}"
            marks = [
                pytest.mark.xfail(raises=error, reason=reason, strict=True)
                for (its_test, phrase), (error, reason) in FAILURES.items()
                if its_test == test and phrase in name
            ]
            found.append(pytest.param(info, value, id=name, marks=marks))
    return pytest.mark.parametrize(("info", "given"), found)


def plain_inputs(info):
    return [(x.desc, x.kwargs) for x in info.optim_inputs_func(device="cpu")]


def all_inputs(info):
    every = upstream._get_optim_inputs_including_global_cliquey_kwargs("cpu", torch.float32, info)
    return [(x.desc, x.kwargs) for x in every]


def build(module, info, params, arguments):
    is_served = module is optim and arguments.get("differentiable")
    with pytest.warns(UserWarning, match="differentiable=True") if is_served else nullcontext():
        return getattr(module, info.name)(params, **copy.deepcopy(arguments))


def run(modules, info, arguments, dtype=torch.float32, schedulers=(), sparse=False, edit=None):
    """Each module's class takes three steps from the state of the one before."""
    random = torch.Generator().manual_seed(0)
    shapes = [(3, 4), (5, 2), (1, 1)] if info.name == "Muon" else [(3, 4), (5,), (), (2, 3, 2)]
    params = [torch.randn(shape, dtype=dtype, generator=random) for shape in shapes]
    saved = None
    for module in modules:
        optimizer = build(module, info, params, arguments)
        if saved:
            optimizer.load_state_dict(through_a_file(edit(saved) if edit else saved))
        attached = [make(optimizer) for make in schedulers]
        for step in range(30 if schedulers else 3):
            for at, param in enumerate(params):
                grad = torch.randn(param.shape, dtype=dtype, generator=random)
                grad = grad.relu().to_sparse() if sparse and param.ndim else grad
                param.grad = None if step == at == 1 else grad
            assert optimizer.step(lambda: 7) == 7
            for each in attached:
                is_plateau = isinstance(each, optim.lr_scheduler.ReduceLROnPlateau)
                each.step(*[1.0] * is_plateau)
        saved = optimizer.state_dict()
    return params, saved


def assert_alike(actual, expected):
    (params, saved), (stock_params, stock_saved) = actual, expected
    torch.testing.assert_close(params, stock_params)
    torch.testing.assert_close(saved["state"], stock_saved["state"])
    assert repr(saved["param_groups"]) == repr(stock_saved["param_groups"])


def test_every_rule_with_a_torch_dialect_is_here():
    assert {x.name for x in SHARED} == {n for n, k in BUILT_IN.items() if "torch" in k.dialects}


@cases("values", all_inputs)
def test_values(info, given):
    has_complex = info.supports_complex and not given.get("fused")
    for dtype in [torch.float32, torch.float64, *[torch.complex64] * has_complex]:
        assert_alike(*(run([x], info, given, dtype) for x in (optim, torch.optim)))


@cases("rounding", lambda info: plain_inputs(info) * (info.name == "Muon"))
def test_muon_differs_only_by_torchs_bfloat16(info, given, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    start, _ = run([], info, given)
    (ours, saved), (stock, stock_saved) = (
        run([torch.optim, x, torch.optim, x], info, given) for x in (optim, torch.optim)
    )
    torch.testing.assert_close(saved["state"], stock_saved["state"])
    for first, last, wanted in zip(start, ours, stock, strict=True):
        assert last.dist(wanted) < 0.005 * first.dist(wanted)


@cases("16 bits", all_inputs)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_state_has_the_same_form_unless_that_would_lose_steps(info, given, dtype):
    ours, stock = (run([x], info, given, dtype)[1]["state"] for x in (optim, torch.optim))
    forms = (
        {(key, name): (x.dtype, x.shape) for key in state for name, x in state[key].items()}
        for state in (ours, stock)
    )
    ours, stock = forms
    assert {name for _, name in ours.keys() - stock.keys()} <= {"step"}  # For the rounding's noise.
    slots = BUILT_IN[info.name](**{"amsgrad": True} if "amsgrad" in given else {})._all_slots
    wide = [n for n, x in slots.items() if x.axes or (x.second_moment and dtype == torch.float16)]
    wide = [] if given.get("differentiable") else wide
    for (key, name), (kind, shape) in stock.items():
        assert ours[key, name] == (torch.float32 if name in wide else kind, shape)


@cases("both ways", all_inputs)
def test_state_goes_both_ways(info, given):
    mixed = run([torch.optim, optim, torch.optim], info, given)
    assert_alike(mixed, run([torch.optim] * 3, info, given))


@cases("old state", plain_inputs)
def test_state_from_before_the_newer_flags(info, given):
    def without_flags(saved):
        for group in saved["param_groups"]:
            for flag in info.not_og_supported_flags:
                group.pop(flag, None)
        for state in saved["state"].values():
            state |= {"step": int(state["step"])} if "step" in state else {}
        return saved

    pair = (run([torch.optim, x], info, given, edit=without_flags) for x in (optim, torch.optim))
    assert_alike(*pair)


@cases("schedulers", lambda info: enumerate(info.scheduler_inputs))
def test_schedulers(info, given):
    assert_alike(*(run([x], info, {}, schedulers=given) for x in (optim, torch.optim)))


@cases("sparse", lambda info: [("tuned", info.metadata_for_sparse)] * info.supports_sparse)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_gradients(info, given):
    arguments, schedulers = given
    pair = (
        run([x], info, arguments, schedulers=schedulers, sparse=True) for x in (optim, torch.optim)
    )
    assert_alike(*pair)


@cases("tensor lr", plain_inputs)
def test_an_lr_of_one_element_with_any_number_of_axes(info, given):
    lr = float(given.get("lr", 0.125))
    expected = run([optim], info, given | {"lr": torch.tensor(lr).item()})[0]
    for shape in [(), (1,), (1, 1)]:
        actual = run([optim], info, given | {"lr": torch.full(shape, lr)})[0]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@cases("idle", plain_inputs)
def test_gradients_stay_and_so_does_a_parameter_without_one_or_without_an_lr(info, given):
    params = [torch.ones(2, 3) for _ in range(3)]
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.0}]
    optimizer = build(optim, info, groups, given)
    params[0].grad = params[2].grad = grad = torch.full((2, 3), 3.0)
    for _ in range(3):
        optimizer.step()
    assert [param.eq(1).all() for param in params] == [False, True, True]
    assert grad.eq(3).all()


@cases("hooks", lambda info: [("defaults", {})])
def test_hooks_copies_and_text(info, given):
    def seen(module):
        param, calls = torch.ones(2, 3), []
        param.grad, optimizer = torch.ones(2, 3), build(module, info, [("w", param)], given)
        for name in (name for name in dir(torch.optim.Optimizer) if name.startswith("register_")):
            getattr(optimizer, name)(lambda *_, name=name: calls.append(name))
        optimizer.step(lambda: calls.append("closure"))
        optimizer.load_state_dict(optimizer.state_dict())
        twin = copy.deepcopy(optimizer)
        return calls, repr(twin), {name for name in vars(twin) if not name.startswith("_")}

    assert seen(optim) == seen(torch.optim)


def error_inputs(info):
    every = info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
    return [(x.optimizer_error_input.desc, x) for x in every]


@cases("errors", error_inputs)
def test_errors(info, given):
    """With torch's type and torch's words."""
    inputs = given.optimizer_error_input
    params = [torch.ones(1, 1, requires_grad=True)] if inputs.params is None else inputs.params
    expect = pytest.warns if issubclass(given.error_type, Warning) else pytest.raises
    expected = expect(given.error_type, match=given.error_regex)
    if given.error_on == upstream.OptimizerErrorEnum.CONSTRUCTION_ERROR:
        with expected:
            getattr(optim, info.name)(params, **inputs.kwargs)
    else:
        optimizer = getattr(optim, info.name)(params, **inputs.kwargs)
        with pytest.warns(UserWarning, match="takes this optimizer's steps"), expected:
            optimizer.step()
