"""Our classes with `like="torch"` beside torch.optim's, on the inputs of torch's own test suite.

`test_processes` runs this file, since importing those inputs freezes the flags of `torch.backends`.
"""

import copy

import pytest
import torch
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

import lion_torch
from tests.support.rules import BUILT_IN

from .support import through_a_file

SHARED = [info for info in optim_db if hasattr(lion_torch, info.name)]

# By a phrase in the case's name: the error that shows the difference, and its reason.
DIFFERENCES = {
    "differentiable": (TypeError, "autograd cannot see into a step, so there is no such argument"),
    "duplicate parameters|": (ValueError, "torch warns and steps such a tensor twice; we refuse"),
    "Tensor lr must be 1-element": (TypeError, "refused too, but as a TypeError"),
    "lr as Tensor doesn't work": (pytest.fail.Exception, "a tensor lr works in every mode"),
    "betas must be either both": (pytest.fail.Exception, "each beta may be a float or a tensor"),
    "as a Tensor is not supported": (pytest.fail.Exception, "tensor betas work in every mode"),
    "not support complex parameters|": (TypeError, "refused too, but as a TypeError"),
    "only support 2D parameters|": (pytest.fail.Exception, "Muon takes convolutions too"),
    "values|Muon": (AssertionError, "torch's iteration rounds more often than ours"),
    "state|Muon": (AssertionError, "the same rounding"),
    "state|Adafactor": (KeyError, "torch cannot step with our eps1, eps2 and flat factors"),
}


def case(*values, name):
    """A listed difference must still be one, and must still show in the same way."""
    marks = [
        pytest.mark.xfail(raises=error, reason=reason, strict=True)
        for phrase, (error, reason) in DIFFERENCES.items()
        if phrase in name
    ]
    return pytest.param(*values, id=name, marks=marks)


def runs(test):
    return [
        case(info, {**each.kwargs, **mode}, name=f"{test}|{info.name}|{each.desc}|{','.join(mode)}")
        for info in SHARED
        for each in info.optim_inputs_func(device="cpu")
        for mode in [{}, *({name: True} for name in info.supported_impls)]
    ]


VALUES, STATES = runs("values"), runs("state")
ERRORS = [
    case(info, each, name=f"{info.name}|{each.optimizer_error_input.desc}|")
    for info in SHARED
    for each in info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
]


def ours(info, params, **arguments):
    return getattr(lion_torch, info.name)(params, like="torch", **copy.deepcopy(arguments))


def stock(info, params, **arguments):
    """Its plain loop, which takes every dtype."""
    plain = {key: x for key, x in arguments.items() if key not in info.supported_impls}
    return info.optim_cls(params, **copy.deepcopy(plain))


def trained(info, arguments, dtype, builders):
    """Each optimizer takes three steps from the state of the one before."""
    random = torch.Generator().manual_seed(0)
    shapes = [(3, 4), (5, 2)] if info.name == "Muon" else [(3, 4), (5,), ()]
    params = [torch.randn(shape, dtype=dtype, generator=random) for shape in shapes]
    saved = None
    for build in builders:
        optimizer = build(info, [param.requires_grad_() for param in params], **arguments)
        if saved:
            optimizer.load_state_dict(through_a_file(saved))
        for step in range(3):
            for at, param in enumerate(params):
                grad = torch.randn(param.shape, dtype=dtype, generator=random)
                param.grad = None if step == at == 1 else grad
            optimizer.step()
        saved = optimizer.state_dict()
    return params


def test_all_shared_classes_are_found_and_no_difference_is_stale():
    assert {info.name for info in SHARED} == {
        n for n, k in BUILT_IN.items() if "torch" in k.dialects
    }
    assert all(
        any(phrase in each.id for each in VALUES + STATES + ERRORS) for phrase in DIFFERENCES
    )


@pytest.mark.parametrize(("info", "arguments"), VALUES)
def test_values(info, arguments):
    for dtype in [torch.float32, torch.float64, *[torch.complex64] * info.supports_complex]:
        torch.testing.assert_close(
            trained(info, arguments, dtype, [ours]), trained(info, arguments, dtype, [stock])
        )


@pytest.mark.parametrize(("info", "arguments"), STATES)
def test_state_goes_to_stock_and_back(info, arguments):
    torch.testing.assert_close(
        trained(info, arguments, torch.float64, [ours, stock, ours]),
        trained(info, arguments, torch.float64, [stock] * 3),
    )


@pytest.mark.parametrize(("info", "error"), ERRORS)
def test_errors(info, error):
    """The same kind of error, in our own words."""
    given = error.optimizer_error_input
    params = [torch.ones(1, requires_grad=True)] if given.params is None else given.params
    expect = pytest.warns if issubclass(error.error_type, Warning) else pytest.raises
    with expect(error.error_type):
        optimizer = ours(info, params, **given.kwargs)
        if error.error_on == OptimizerErrorEnum.STEP_ERROR:
            optimizer.step()
