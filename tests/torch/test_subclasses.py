"""Parameters that are no plain tensors get a plain tensor's values, or are left alone."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

import lion_torch
from lion_torch import optim

pytestmark = pytest.mark.filterwarnings("error:torch.optim")


class Labelled(nn.Parameter):
    pass


class Copying(torch.Tensor):
    """Like a quantised weight, it has no views to write through."""

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        result = operator(*tree_map_only(cls, lambda x: x.inner, args), **kwargs or {})
        if operator._schema.is_mutable:
            return args[0] if operator._schema.returns else None
        if operator.overloadpacket in (torch.ops.aten.detach, torch.ops.aten.clone):
            return cls(result)
        return tree_map_only(torch.Tensor, torch.clone, result)


def start():
    return torch.linspace(-1, 1, 12).view(3, 4).clone()


def train(kind, param, grad=start, **arguments):
    """Beside a plain tensor, which is stepped first."""
    params = [nn.Parameter(start()), param]
    optimizer = kind(params, lr=0.1, **arguments)
    for _ in range(2):
        params[0].grad, param.grad = start(), grad()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    return params


@pytest.mark.parametrize("how", [{}, {"foreach": True}], ids=str)
@pytest.mark.parametrize("kind", [optim.AdamW, lion_torch.Lamb])
def test_subclasses_get_a_plain_tensors_values(kind, how):
    plain, labelled = train(kind, Labelled(start()), **how)
    _, pair = train(kind, nn.Parameter(TwoTensor(start(), start())), **how)
    assert not torch.equal(plain, start())
    assert all(torch.equal(x, plain) for x in (labelled, pair.a, pair.b))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_so_does_torchaos_weight_for_float8():
    from torchao.float8.float8_training_tensor import LinearMMConfig
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor

    weight = WeightWithDynamicFloat8CastTensor(start(), LinearMMConfig(), torch.float8_e4m3fn)
    plain, param = train(optim.AdamW, nn.Parameter(weight))
    assert torch.equal(param._tensor, plain)


def jagged():
    return torch.nested.nested_tensor(list(start().split(2)), layout=torch.jagged)


@pytest.mark.parametrize(
    ("data", "dense", "cause"),
    [
        (lambda: Copying(start()), lambda x: x.inner, "is a Copying, which does not take"),
        (lambda: start().to_sparse(), torch.Tensor.to_dense, "layout torch.sparse_coo"),
        (jagged, lambda x: x.values(), "is nested"),
    ],
    ids=["no views", "sparse", "nested"],
)
def test_the_others_are_refused_or_left_to_torch(data, dense, cause):
    def run(kind, **arguments):
        param = nn.Parameter(data())
        grad = start if isinstance(param, Copying) else lambda: param.detach().clone()
        return dense(train(kind, param, grad, **arguments)[1]).detach()

    with pytest.raises(TypeError, match=cause):
        run(lion_torch.SGD, momentum=0.9)
    with pytest.warns(UserWarning, match=cause):
        found = run(optim.SGD, momentum=0.9)
    assert torch.equal(found, run(torch.optim.SGD, momentum=0.9))
    assert not torch.equal(found, start())


@pytest.mark.parametrize("kind", [optim.AdamW, lion_torch.Lamb, lion_torch.Adafactor])
def test_lazy_and_parametrized_modules(kind):
    found = []
    for is_lazy in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(parametrizations.weight_norm(nn.Linear(3, 4)), nn.LazyLinear(2))
        if not is_lazy:
            model(torch.ones(3))
        optimizer = kind(model.parameters())
        for _ in range(2):
            model(torch.ones(3)).square().sum().backward()
            optimizer.step()
        found.append(list(model.parameters()))
    torch.testing.assert_close(*found, rtol=0, atol=0)
