"""No script or loader takes 8-bit codes for numbers."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import lion_torch
from lion_core._compile.codes import converted
from lion_torch import optim

from .support import through_a_file

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "error:torch.optim")
SHAPE = (21, 40)
MASK = torch.arange(21 * 40).view(SHAPE) % 3 > 0


def network():
    torch.manual_seed(0)
    return torch.nn.Linear(*SHAPE[::-1], bias=False)


def train(model, optimizer, steps):
    """How far the weight has moved."""
    before = model.weight.detach().clone()
    for step in steps:
        torch.manual_seed(step)
        model.weight.grad = torch.randn_like(model.weight) + 1
        optimizer.step()
    model.zero_grad()
    return model.weight.detach() - before


def assert_near(moved, expected):
    assert moved.dist(expected) < 0.05 * expected.norm()


def each(edit, assign=False):
    def script(model, state):
        for key, x in state.items():
            if torch.is_tensor(x) and x.is_floating_point() and x.ndim:
                result = edit(x)
                state[key] = result if assign else x

    return script


def anew(edit):
    return each(edit, assign=True)


def without_a_row(model, state):
    model.weight.data = model.weight.data[1:].clone()
    anew(lambda x: x[1:])(model, state)


def row_by_row(x):
    for at, row in enumerate(x):
        row.mul_(at % 2)


SCRIPTS = {
    "masked": each(lambda x: x.mul_(MASK)),
    "masked anew": anew(lambda x: x * MASK),
    "masked by index": each(lambda x: x.__setitem__(MASK, 0)),
    "halved": each(lambda x: x.mul_(0.5)),
    "halved through data": each(lambda x: x.data.mul_(0.5)),
    "halved into itself": each(lambda x: torch.mul(x, 0.5, out=x)),
    "halved in a list": each(lambda x: torch._foreach_mul_([x], 0.5)),
    "given data": each(lambda x: setattr(x, "data", x.data * 0.5)),
    "a row zeroed": each(lambda x: x.__setitem__(20, 0)),
    "a column zeroed": each(lambda x: x.t()[3].zero_()),
    "rows copied": each(lambda x: x.__setitem__(slice(0, 7), x[7:14])),
    "row by row": each(row_by_row),
    "a row dropped": without_a_row,
    "zeroed": each(lambda x: x.zero_()),
    "replaced by zeros": anew(torch.zeros_like),
    "moved": anew(lambda x: x.to("cpu", copy=True)),
    "cloned": anew(lambda x: x.detach().clone()),
    "through NumPy": anew(lambda x: torch.tensor(x.numpy() * 0.5)),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_acts_as_on_float32_slots(name):
    moved = []
    for dtype in ("int8", None):
        model = network()
        kind = lion_torch.AdamW if len(name) % 2 else optim.AdamW
        train(model, optimizer := kind(model.parameters(), slot_dtype=dtype), range(3))
        SCRIPTS[name](model, state := optimizer.state[model.weight])
        moved.append(train(model, optimizer, [3, 4]))
        assert state["exp_avg"].nbytes == model.weight.numel() * (1 if dtype else 4)
    assert_near(*moved)


def test_a_slot_and_its_views_show_the_values_of_each_step():
    optimizer = lion_torch.AdamW((model := network()).parameters(), slot_dtype="int8")
    train(model, optimizer, [0])
    slot = optimizer.state[model.weight]["exp_avg"]
    corner = slot[19:, ::7]
    train(model, optimizer, [1])
    values = torch.from_numpy(converted(slot.codes.numpy(), "float32"))
    assert torch.equal(slot, values)
    assert corner.tolist() == values[19:, ::7].tolist()
    assert slot.norm() == values.norm()
    assert str(values) in repr(slot)
    for twin in (copy.deepcopy(slot), pickle.loads(pickle.dumps(slot))):
        assert torch.equal(twin.codes, slot.codes)
    for edit in (slot.t_, lambda: slot.resize_(3), lambda: slot.view(torch.int32)):
        with pytest.raises(RuntimeError, match="an int8 slot"):
            edit()


def by_file(model, old, new, folder):
    new.load_state_dict(through_a_file(old.state_dict()))


def in_memory(model, old, new, folder):
    new.load_state_dict(old.state_dict())


def by_checkpoint(model, old, new, folder):
    dcp.save(get_optimizer_state_dict(model, old), checkpoint_id=folder)
    state = get_optimizer_state_dict(model, new)
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(model, new, state)


CLASSES = {
    "torch": (torch.optim, {}),
    "drop-in": (optim, {}),
    "ours": (lion_torch, {"like": "torch"}),
    "drop-in int8": (optim, {"slot_dtype": "int8"}),
    "ours int8": (lion_torch, {"like": "torch", "slot_dtype": "int8"}),
}
PAIRS = [(a, b) for a in CLASSES for b in CLASSES if "int8" in a + b]


@pytest.mark.sampled
@pytest.mark.parametrize("load", [by_file, in_memory, by_checkpoint])
@pytest.mark.parametrize("pair", PAIRS, ids=" to ".join)
@pytest.mark.parametrize(("name", "settings"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_every_loader_converts(name, settings, pair, load, tmp_path):
    model, twin = network(), network()
    old, new = (
        getattr(module, name)(model.parameters(), **settings, **own)
        for module, own in map(CLASSES.get, pair)
    )
    stock = getattr(torch.optim, name)(twin.parameters(), **settings)
    train(model, old, range(3))
    train(twin, stock, range(3))
    load(model, old, new, tmp_path)
    assert_near(train(model, new, [3, 4]), train(twin, stock, [3, 4]))


def test_the_values_of_any_codes_are_saved_and_loaded_exactly():
    torch.manual_seed(0)
    param = torch.zeros(512, 256)
    optimizer = lion_torch.Adam([param], betas=(0.0, 0.0), slot_dtype="int8")
    spread = 2 ** (torch.randn(512, 256) * torch.rand(512, 1) * 8 + torch.randn(512, 1) * 30)
    param.grad = spread * torch.where(torch.rand(512, 256) < torch.rand(512, 1) ** 8, -1, 1)
    param.grad[:64] = 1 + torch.rand(64, 256) * 2**-7  # The largest may round down to a power of 2.
    optimizer.step()
    before = {name: x.clone() for name, x in optimizer.state[param].items()}
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    assert b"lion_torch" not in file.getvalue()
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    after = {name: x.clone() for name, x in optimizer.state[param].items()}
    torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)
