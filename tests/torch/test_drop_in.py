"""`lion_torch.optim` beside `torch.optim`: the same names, arguments and state, and our values."""

import copy
import importlib
import inspect
import pickle
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.fx.experimental.proxy_tensor import make_fx

import lion_core
import lion_torch
from lion_torch import optim
from tests.support.rules import BUILT_IN

from .support import through_a_file

# Any step that torch takes in our place warns, and so fails a test that does not expect it.
pytestmark = pytest.mark.filterwarnings("error:torch.optim")

NAMES = [name for name, kind in BUILT_IN.items() if "torch" in kind.dialects]
# With these, each has all of its slots.
FULL = {
    "SGD": {"momentum": 0.9, "dampening": 0.5},
    "Adam": {"amsgrad": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.25},
}
SCHEDULE = lion_core.Schedule("cosine", 9, warmup_steps=2, start=0.5)
each_class = pytest.mark.parametrize("name", NAMES)


def network(dtype=torch.float32, bias=False):
    torch.manual_seed(0)
    layers = torch.nn.Linear(5, 7, bias), torch.nn.Linear(7, 3, bias)
    return torch.nn.Sequential(*layers).to(dtype)


def build(module, name, model, **arguments):
    arguments = {"lr": 0.01, "weight_decay": 0.1, **FULL.get(name, {}), **arguments}
    return getattr(module, name)(model.named_parameters(), **arguments)


def train(optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = torch.randn_like(param) if param.requires_grad else None
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def weights(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def assert_equal(actual, expected):
    torch.testing.assert_close(weights(actual), weights(expected), rtol=0, atol=0)


def assert_close(actual, expected):
    is_rough = type(expected).__name__ == "Muon"  # torch iterates in bfloat16.
    tolerance = {"atol": 1e-3, "rtol": 0} if is_rough else {}
    torch.testing.assert_close(weights(actual), weights(expected), **tolerance)


def layout(optimizer):
    """All of a state_dict but the values of its slots."""
    saved = optimizer.state_dict()
    tensors = {
        key: [(name, x.dtype, x.shape, name == "step" and x.item()) for name, x in state.items()]
        for key, state in saved["state"].items()
    }
    return saved["param_groups"], {key: sorted(x) for key, x in tensors.items()}


def served_by_torch(cause):
    return pytest.warns(UserWarning, match=f"takes this optimizer's steps.*{cause}")


@each_class
def test_the_signature_is_torchs_and_then_keywords(name):
    ours, stock = (inspect.signature(getattr(x, name)).parameters for x in (optim, torch.optim))
    assert list(ours.values())[: len(stock)] == list(stock.values())
    added = list(ours.values())[len(stock) :]
    assert {x.kind for x in added} == {inspect.Parameter.KEYWORD_ONLY}
    assert {"schedule", "clip", "no_decay", "slot_dtype", "kahan"} <= {x.name for x in added}
    defaults = getattr(optim, name)(network().parameters(), **{x.name: x.default for x in added})
    assert_equal(train(defaults, [1]), train(getattr(optim, name)(network().parameters()), [1]))


def test_every_other_name_is_torchs():
    assert optim.__all__ == torch.optim.__all__
    ours = {name for name in optim.__all__ if getattr(optim, name) is not vars(torch.optim)[name]}
    assert ours == set(NAMES)
    assert all(issubclass(getattr(optim, name), getattr(torch.optim, name)) for name in ours)
    assert issubclass(optim.AdamW, optim.Adam) == issubclass(torch.optim.AdamW, torch.optim.Adam)
    assert importlib.import_module("lion_torch.optim.lr_scheduler") is torch.optim.lr_scheduler
    assert importlib.import_module("lion_torch.optim.adamw").AdamW is optim.AdamW
    assert importlib.import_module("torch.optim.adamw").AdamW is torch.optim.AdamW
    assert "optim" not in lion_torch.__all__


@pytest.mark.sampled
@each_class
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_values_are_the_rules_and_the_state_is_torchs(name, dtype):
    ours, stock = (train(build(x, name, network(dtype)), range(3)) for x in (optim, torch.optim))
    assert ours.defaults == stock.defaults
    storage = {"slot_dtype": dtype, "kahan": False, "like": "torch"}
    storage |= {"eps1": torch.finfo(dtype).eps} if name == "Adafactor" else {}
    assert_equal(ours, train(build(lion_torch, name, network(dtype), **storage), range(3)))
    if dtype != torch.float32 and name in ("SGD", "Muon", "Adafactor"):  # These keep more.
        ours = train(build(optim, name, network(dtype), rounding="nearest"), range(3))
        assert layout(ours)[1] == layout(stock)[1]
    else:
        assert layout(ours) == layout(stock)


@each_class
def test_a_run_goes_from_torch_to_ours_and_back(name):
    model, saved = network(), None
    for at, module in enumerate([torch.optim, optim, torch.optim, optim]):
        optimizer = build(module, name, model, lr=0.5 if saved else 0.01)
        if saved:
            optimizer.load_state_dict(through_a_file(saved))
        saved = train(optimizer, range(2 * at, 2 * at + 2)).state_dict()
    stock = train(build(torch.optim, name, network()), range(8))
    assert_close(optimizer, stock)
    assert layout(optimizer)[1] == layout(stock)[1]


@pytest.mark.sampled(4)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@each_class
def test_distributed_checkpoints_pass_both_ways(name, tmp_path):
    for at, module in enumerate([torch.optim, optim, torch.optim]):
        optimizer = build(module, name, model := network())
        if at:
            state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            dcp.load(state, checkpoint_id=tmp_path / str(at - 1))
            set_state_dict(
                model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
            )
        train(optimizer, range(2 * at, 2 * at + 2))
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=tmp_path / str(at))
    assert_close(optimizer, train(build(torch.optim, name, network()), range(6)))


OWN = {
    "schedule": SCHEDULE,
    "clip": lion_core.Clip(global_norm=2.0),
    "no_decay": ["1.weight"],
    "slot_dtype": torch.float32,
    "kahan": True,
}
RESUMPTIONS = {
    "file": lambda old, new: new.load_state_dict(through_a_file(old.state_dict())) or new,
    "pickle": lambda old, new: pickle.loads(pickle.dumps(old)),
    "copy": lambda old, new: copy.deepcopy(old),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["AdamW", "Adagrad", "NAdam", "SGD"])
@pytest.mark.parametrize("own", [{}, OWN], ids=["plain", "own"])
@pytest.mark.parametrize("resume", RESUMPTIONS.values(), ids=RESUMPTIONS)
def test_a_resumed_run_is_exact_in_16_bits(name, own, resume):
    model = network(torch.bfloat16)
    first = train(build(optim, name, model, **own), range(3))
    resumed = train(resume(first, build(optim, name, model, **own)), range(3, 6))
    storage = {"slot_dtype": torch.bfloat16, "kahan": False, "like": "torch"} | own
    assert_equal(
        resumed, train(build(lion_torch, name, network(torch.bfloat16), **storage), range(6))
    )


def test_torchs_state_leaves_our_settings_as_they_are_and_places_the_schedule():
    def grouped(module, model, first, **arguments):
        groups = [{"params": model[0].parameters(), **first}, {"params": model[1].parameters()}]
        return module.Adam(groups, **arguments)

    model, first = network(), {"clip": lion_core.Clip(value=0.125)}
    stock = train(grouped(torch.optim, model, {}), range(3))
    twin = copy.deepcopy(model)
    ours = grouped(optim, model, first, clip=None, schedule=SCHEDULE)
    released = grouped(lion_torch, twin, first, schedule=SCHEDULE, like="torch")
    for optimizer in (ours, released):
        optimizer.load_state_dict(through_a_file(stock.state_dict()))
    assert_equal(train(ours, [3, 4]), train(released, [3, 4]))
    stock.load_state_dict(ours.state_dict())
    ours.load_state_dict(train(stock, [5]).state_dict())
    assert [group["updates"] for group in ours.param_groups] == [6, 6]


def test_a_carry_that_torch_has_passed_on_is_dropped():
    model = network(torch.bfloat16)
    ours, stock = build(optim, "AdamW", model, kahan=True), build(torch.optim, "AdamW", model)
    stock.load_state_dict(train(ours, [0]).state_dict())
    assert all("carry" in state for state in ours.state.values())
    ours.load_state_dict(train(stock, [1]).state_dict())
    assert not any("carry" in state for state in ours.state.values())
    train(ours, [2])


def test_a_count_advances_in_place():
    """Whoever holds the tensor sees it advance, and may advance it too, as in Hogwild."""
    pair = [train(build(x, "Adam", network()), [0]) for x in (optim, torch.optim)]
    for optimizer in pair:
        state = optimizer.state[weights(optimizer)[0]]
        held = state["step"].share_memory_()
        train(optimizer, [1])
        held += 5
        train(optimizer, [2, 3])
        assert state["step"] is held
        assert held.item() == 9
    assert_close(*pair)


def test_edits_of_a_state_without_a_count_are_seen():
    edits = [
        lambda states, p, q: states[p].update(momentum_buffer=torch.ones_like(p)),
        lambda states, p, q: states[p].update(momentum_buffer=None),
        lambda states, p, q: states[q].update(other=states[q].pop("momentum_buffer")),
        lambda states, p, q: states.clear(),
    ]
    pair = [train(build(x, "SGD", network()), range(3)) for x in (optim, torch.optim)]
    for edit in edits:
        for optimizer in pair:
            edit(optimizer.state, *weights(optimizer))
            train(optimizer, range(3))
        assert_close(*pair)


def test_a_count_goes_past_what_float32_holds():
    optimizer = train(build(optim, "Adam", network()), [0])
    state = optimizer.state[weights(optimizer)[0]]
    state["step"].fill_(2**24 - 2)
    train(optimizer, range(5))
    assert state["step"].item() == 2**24 + 3


def test_scalars_follow_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        ours, stock = (train(build(x, "NAdam", network()), [0]) for x in (optim, torch.optim))
    finally:
        torch.set_default_dtype(torch.float32)
    assert layout(ours) == layout(stock)


@pytest.mark.parametrize(
    "arguments",
    [
        {"lr": torch.tensor(0.01), "betas": (torch.tensor(0.5), torch.tensor(0.75))},
        {"amsgrad": 1, "maximize": None, "weight_decay": 1},
        {"decoupled_weight_decay": True, "maximize": True},
        {"fused": True},
        {"foreach": True},
    ],
    ids=lambda arguments: ",".join(arguments),
)
def test_arguments_as_torch_takes_them(arguments):
    pair = (build(x, "Adam", network(bias=True), **arguments) for x in (optim, torch.optim))
    assert_close(*(train(optimizer, range(3)) for optimizer in pair))


def test_a_scheduler_and_a_later_group_with_labels():
    pair = []
    for module in (optim, torch.optim):
        model = network()
        optimizer = module.SGD(model[0].parameters(), momentum=0.9)
        optimizer.add_param_group({"params": model[1].weight, "no_decay": True, "clip": 1.0})
        scheduler = module.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
        for step in range(5):
            train(optimizer, [step])
            scheduler.step()
        pair.append(optimizer)
    assert_close(*pair)


def test_a_scaler_unscales_and_skips():
    pair = []
    for module in (optim, torch.optim):
        optimizer = build(module, "AdamW", model := network(), fused=True)
        scaler = torch.amp.GradScaler("cpu")
        for factor in (1, float("inf"), 2):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(5)).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        pair.append(optimizer)
    assert_close(*pair)
    assert layout(pair[0]) == layout(pair[1])


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [("SGD", {"momentum": 1.5}, "momentum must"), ("RMSprop", {"alpha": 1.0}, "alpha must")],
)
def test_torch_serves_what_the_rule_refuses_with_one_warning(name, arguments, cause):
    calls = []
    with served_by_torch(cause) as caught:
        ours = build(optim, name, network(), **arguments)
        ours.register_step_post_hook(lambda *_: calls.append("hook"))
        train(ours, range(3))
        assert ours.step(lambda: calls.append("closure") or 7) == 7
    assert [warning.filename for warning in caught] == [__file__]
    assert calls == ["hook"] * 3 + ["closure", "hook"]
    assert_equal(ours, train(build(torch.optim, name, network(), **arguments), range(3)))


def test_torch_serves_a_differentiable_step():
    start = torch.tensor([1.0, 2.0], requires_grad=True)
    param = start.clone()
    param.grad = 3 * start
    with served_by_torch("differentiable=True"):
        optim.SGD([param], lr=0.25, differentiable=True).step()
    assert torch.autograd.grad(param.sum(), start)[0].tolist() == [0.25, 0.25]


@pytest.mark.parametrize("name", ["AdamW", "NAdam"])
def test_capturable_counts_are_saved_and_reach_torch(name):
    first = train(build(optim, name, model := network(), capturable=True), range(2))
    resumed = build(optim, name, model, capturable=True)
    resumed.load_state_dict(through_a_file(first.state_dict()))
    assert_equal(train(resumed, [2, 3]), plain := train(build(optim, name, network()), range(4)))
    stock = build(torch.optim, name, model)
    stock.load_state_dict(resumed.state_dict())
    stock.param_groups[0]["capturable"] = False  # torch wants an accelerator.
    assert_close(train(stock, [4]), train(plain, [4]))


def test_torch_serves_some_steps_in_the_middle_of_a_run():
    pair = [train(build(x, "SGD", network()), [0]) for x in (optim, torch.optim)]
    with served_by_torch("momentum must"):
        for optimizer in pair:
            for step, momentum in enumerate([1.25, 0.5, 0.5, 1.25], 1):
                optimizer.param_groups[0]["momentum"] = momentum
                train(optimizer, [step])
    assert_close(*pair)


def test_torch_serves_a_parameter_that_appears_twice():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*duplicate parameters")
        pair = [x.Adam([network()[0].weight] * 2) for x in (optim, torch.optim)]
    with served_by_torch("appears twice"):
        assert_equal(*(train(optimizer, range(2)) for optimizer in pair))


def test_torch_serves_a_subclass_that_gathers_its_own_tensors():
    class FirstOnly(optim.SGD):
        def _init_group(self, group, *lists):
            return super()._init_group({**group, "params": group["params"][:1]}, *lists)

    with served_by_torch("FirstOnly has its own _init_group"):
        first, second = weights(train(FirstOnly(network().parameters()), [0]))
    assert not torch.equal(first, network()[0].weight)
    assert torch.equal(second, network()[1].weight)


def test_torch_serves_a_trace_which_would_miss_our_kernel():
    def step(param, grad):
        param.grad = grad
        optim.SGD([param], lr=0.5).step()
        return param

    with served_by_torch("a graph is being traced"):
        graph = make_fx(step)(torch.zeros(2), torch.ones(2))
    assert graph(torch.ones(2), torch.full((2,), 4.0)).tolist() == [-1, -1]


@pytest.mark.parametrize("error", [TypeError, ValueError])
def test_an_error_in_the_engine_is_not_passed_on_to_torch(error, monkeypatch):
    def broken(*args):
        raise error("a fault")

    monkeypatch.setattr("lion_torch._optim.cohort.plan", broken)
    optimizer = build(optim, "Adam", model := network())
    with pytest.raises(error, match="a fault"):
        train(optimizer, [0])
    torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)


def test_torch_serves_a_float16_step_between_ours():
    optimizer = train(build(optim, "RMSprop", network(torch.float16), foreach=True), [0])
    optimizer.param_groups[0]["alpha"] = 1.0
    with served_by_torch("alpha must"):
        train(optimizer, [1])
    optimizer.param_groups[0]["alpha"] = 0.99
    train(optimizer, [2])
    assert {state["square_avg"].dtype for state in optimizer.state.values()} == {torch.float32}


def test_our_settings_are_never_dropped():
    clip = lion_core.Clip(norm=1.0)
    with pytest.raises(ValueError, match=r"differentiable=True.* as it has no clip"):
        optim.Adam(network().parameters(), differentiable=True, clip=clip)
    optimizer = optim.Adam(network().parameters())
    with pytest.raises(ValueError, match="pass clip=None"):
        optimizer.add_param_group({"params": torch.ones(1), "clip": clip})
    assert len(optimizer.param_groups) == 1
    with pytest.raises(ValueError, match="'bais' matches none"):
        build(optim, "Adam", network(), no_decay=["bais"])
    with pytest.raises(TypeError, match="unexpected keyword argument 'like'"):
        build(optim, "Adam", network(), like="keras")


def test_freed_memory_is_not_passed_on_to_torch():
    optimizer = train(build(optim, "Adam", network()), [0])
    param = weights(optimizer)[0]
    param.grad = torch.ones_like(param)
    optimizer.state[param]["exp_avg"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been freed"):
        optimizer.step()


@pytest.mark.parametrize("module", [optim, lion_torch], ids=lambda x: x.__name__)
@pytest.mark.parametrize("name", ["AdamW", "Adagrad"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float8_e4m3fn], ids=str)
def test_a_quantised_base_may_be_in_the_list(module, name, dtype, tmp_path):
    model = network()
    model.base = torch.nn.Parameter(torch.ones(2, 2).to(dtype), requires_grad=False)
    saved = train(build(torch.optim, name, model), [0]).state_dict()
    optimizer = build(module, name, model)
    optimizer.load_state_dict(saved)
    with lion_torch.record(optimizer, tmp_path, model):
        train(optimizer, [1])
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    lion_torch.restore(lion_torch.snapshot(optimizer, model), optimizer, model)
    train(optimizer, [2])
    assert model.base.float().eq(1).all()
    twin = network()
    twin.base = model.base
    stock = train(build(torch.optim, name, twin), range(3))
    torch.testing.assert_close(weights(optimizer)[1:], weights(stock)[1:])


@pytest.mark.sampled
@each_class
@pytest.mark.parametrize("own", [{}, {"schedule": SCHEDULE}], ids=["plain", "scheduled"])
def test_a_snapshot_goes_to_the_released_class_and_back(name, own):
    model, snap = network(), None
    for at, module in enumerate([optim, lion_torch, optim]):
        like = {"like": "torch"} if module is lion_torch else {}
        optimizer = build(module, name, model, **own, **like)
        if snap:
            lion_torch.restore(snap, optimizer, model)
        snap = lion_torch.snapshot(train(optimizer, range(2 * at, 2 * at + 2)), model)
    whole = train(build(optim, name, network(), **own), range(6))
    assert_equal(optimizer, whole)
    assert layout(optimizer) == layout(whole)
