"""`convert` on a `torch.save` of model and optimizer, and on distributed checkpoints."""

import json
import subprocess
import sys
import tracemalloc
import zipfile
from functools import partial

import lion_pytorch
import prodigyopt
import pytest
import pytorch_optimizer
import torch
from torch import nn, optim
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.optim import lr_scheduler

import lion_torch
from lion_conformance import convert
from lion_core import SGD, AdamW, Clip, Muon, NoDecay, Part, Partition, Rule, Schedule, Snapshot
from lion_core._util import progress
from tests.convert.support import assert_same_run, decay_groups, network, refusal, train
from tests.support.command import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests", "ignore:torch.distributed is")
IN_ORDER = ("--order", "model")


def saved(path, make=optim.AdamW, schedule=None, model=None, groups=decay_groups, **more):
    """Trains and saves. Returns the live snapshot."""
    model = model or network()
    optimizer = make(groups(model), lr=0.01)
    scheduler = schedule and schedule(optimizer)
    train(model, optimizer, scheduler)
    more |= {"scheduler": scheduler.state_dict()} if scheduler else {}
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **more}, path)
    return lion_torch.snapshot(optimizer, model, scheduler)


def warm_cosine(optimizer):
    warmup = lr_scheduler.LinearLR(optimizer, 0.25, total_iters=2)
    phases = [warmup, lr_scheduler.CosineAnnealingLR(optimizer, 8)]
    return lr_scheduler.SequentialLR(optimizer, phases, [2])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "last.pt"


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    "make",
    [
        optim.AdamW,
        optim.Adam,
        optim.Adagrad,
        optim.Adamax,
        optim.NAdam,
        optim.RAdam,
        optim.Adadelta,
        optim.Adafactor,
        partial(optim.Adam, amsgrad=True),
        partial(optim.RMSprop, centered=True, momentum=0.5),
        partial(optim.SGD, momentum=0.9, nesterov=True),
        partial(lion_torch.Lamb, fused=False),
        partial(lion_torch.optim.AdamW, clip=Clip(value=0.01), kahan=True),
        lion_pytorch.Lion,
        pytest.param(partial(prodigyopt.Prodigy, d0=0.1, d_coef=1e3), id="prodigyopt"),
        pytest.param(partial(lion_torch.Prodigy, d0=0.1, d_coef=1e3), id="Prodigy"),
        pytest.param(partial(pytorch_optimizer.AdEMAMix, t_alpha_beta3=5), id="AdEMAMix"),
    ],
)
def test_each_optimizer_with_ties_buffers_frozen_tensors_and_groups(path, make):
    live = saved(path, make, warm_cosine)
    snap = convert(path, path.with_name("run.safetensors"), order="model", clip=None)
    assert_same_run(snap, live)
    assert_same_run(Snapshot.load(path.with_name("run.safetensors")), live)
    statistics = ["bn.running_mean", "bn.running_var", "bn.num_batches_tracked"]
    assert [*snap.untrained] == ["frozen.weight", *statistics]
    assert snap.recipe == live.recipe
    assert snap.recipe.schedule == Schedule("cosine", 10, warmup_steps=2, start=0.25)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes_and_our_partition(path, dtype):
    rule = Partition([Part(SGD(momentum=0.9), "embed"), AdamW(no_decay=["bias"])])
    model = network().to(dtype)
    named = [(n, p) for n, p in model.named_parameters() if p.requires_grad]
    live = saved(path, lambda *a, lr: lion_torch.from_rule(rule, named, fused=False), model=model)
    assert_same_run(convert(path, clip=None), live)


def test_the_layout_of_ademamixs_authors(path):
    live = saved(path, partial(lion_torch.AdEMAMix, alpha_warmup=9, fused=False))
    its = (file := torch.load(path))["optimizer"]
    kept = "params lr betas eps alpha beta3_warmup alpha_warmup weight_decay".split()  # noqa: SIM905
    its["param_groups"] = [{key: x[key] for key in kept} for x in its["param_groups"]]
    for state in its["state"].values():
        state["exp_avg_fast"] = state.pop("exp_avg")
    torch.save(file, path)
    assert_same_run(convert(path, order="model", clip=None), live)


def test_slots_in_8_bits(path):
    model = nn.Sequential(nn.Embedding(7, 1024), nn.Linear(1024, 7))
    live = saved(path, partial(lion_torch.AdamW, slot_dtype="int8", fused=False), model=model)
    assert live._slot("exp_avg")["0.weight"].dtype == "int8"
    assert_same_run(convert(path, order="model", clip=None), live)


def test_our_factored_slots_do_not_show_which_tensor_is_frozen(path):
    live = saved(path, partial(lion_torch.Adafactor, fused=False))
    with pytest.raises(ValueError, match="Give --names"):
        convert(path)
    names = [name for name, p in network().named_parameters() if p.requires_grad]
    assert_same_run(convert(path, names=names, clip=None), live)


def test_muon_and_adamw_as_two_optimizers(path):
    model = network()
    matrices, vectors = decay_groups(model)
    both = optim.Muon([matrices]), optim.AdamW([vectors])
    for optimizer in both:
        train(model, optimizer)
    torch.save({"model": model.state_dict(), "optimizers": [x.state_dict() for x in both]}, path)
    snap = convert(path, order="model", clip=None)
    expected = Muon(weight_decay=0.1, like="torch"), AdamW(weight_decay=0.0, like="torch")
    assert tuple(part.rule for part in snap.recipe.parts) == expected
    held = both[0].state[model.second.weight]["momentum_buffer"]
    assert (snap._slot("momentum_buffer")["second.weight"] == held.numpy()).all()


def test_frozen_tensors_inside_the_optimizer_and_a_compiled_model(path):
    model = nn.Sequential()
    model.add_module("_orig_mod", network())
    live = saved(path, model=model, groups=nn.Module.parameters)
    assert_same_run(convert(path, order="model", clip=None), live)


def test_the_command_prints_the_recipe(path, capsys):
    live, out = saved(path, schedule=warm_cosine), path.with_name("run.safetensors")
    assert main(["convert", str(path), str(out), *IN_ORDER]) == 0
    text, notes = capsys.readouterr()
    assert "no_decay=NoDecay(max_rank=1)" in text
    assert "does not say whether gradients were clipped: give --clip" in notes
    options = [*IN_ORDER, "--clip", "Clip(global_norm=2)", "--json"]
    assert main(["convert", str(path), str(out), *options]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["updates"], found["tensors"], found["notes"]) == (3, 11, [])
    expected = live.recipe.replace(clip=Clip(global_norm=2), clip_eps=1e-6)
    assert Rule.from_json(json.dumps(found["recipe"])) == Snapshot.load(out).recipe == expected


def test_names_that_shapes_do_not_show_are_asked_for(path, capsys):
    model = network()
    model.first.requires_grad_(False)
    live = saved(path, model=model)
    assert "train. Give --names" in refusal(capsys, path)
    names = [name for name, p in model.named_parameters() if p.requires_grad]
    assert_same_run(convert(path, names=names, clip=None), live)
    file = path.with_name("names.json")
    file.write_text(json.dumps(names, indent=1), encoding="utf-16")
    assert main(["convert", str(path), str(path.with_name("out")), "--names", str(file)]) == 0
    file.write_text(json.dumps(["nope", *names]))
    assert "the weights lack 'nope'" in refusal(capsys, path, "--names", file)


def test_it_is_not_assumed_that_biases_have_no_decay(path, capsys):
    def norms_apart(model):
        own = set(model.bn.parameters())
        rest = [p for p in model.parameters() if p.requires_grad and p not in own]
        return [{"params": rest}, {"params": model.bn.parameters(), "weight_decay": 0.0}]

    live = saved(path, groups=norms_apart)
    assert "in which group" in refusal(capsys, path)
    names = [[*live.weights][:-2], ["bn.weight", "bn.bias"]]
    assert_same_run(snap := convert(path, names=names, clip=None), live)
    assert snap.recipe.no_decay.names == (r"(^|[./])bn\.bias$", r"(^|[./])bn\.weight$")


def test_groups_in_another_order_than_the_model(path, capsys):
    def backwards(model):
        return [p for p in model.parameters() if p.requires_grad][::-1]

    live = saved(path, groups=backwards)
    assert "Give --names" in refusal(capsys, path)
    assert_same_run(convert(path, names=[[*live.weights]], clip=None), live)


def test_a_schedule_that_is_code_is_asked_for_and_checked(path, capsys):
    saved(path, schedule=lambda x: lr_scheduler.LambdaLR(x, lambda step: 1 - step / 10))
    with pytest.warns(UserWarning, match="function of its own.*give --schedule"):
        snap = convert(path, order="model", clip=None)
    with pytest.warns(UserWarning, match="the recipe lacks the schedule"):
        assert snap.recipe.lr == pytest.approx(0.007)
    recipe = convert(path, schedule=Schedule("linear", 10), order="model", clip=None).recipe
    assert (recipe.lr, recipe.schedule) == (0.01, Schedule("linear", 10))
    line = refusal(capsys, path, *IN_ORDER, "--schedule", "Schedule('linear', 20)")
    assert "the lr is 0.007, but the schedule gives 0.0085" in line


def test_a_schedule_that_also_moves_the_momentum_is_not_taken_for_one_that_does_not(path):
    saved(path, schedule=lambda x: lr_scheduler.OneCycleLR(x, 0.1, 10))
    with pytest.warns(UserWarning, match="also moves the momentum"):
        convert(path, order="model", clip=None)


def test_several_sets_of_weights_and_weights_in_another_file(path, capsys):
    live, tree = saved(path), torch.load(path)
    averaged = {name: 0 * x for name, x in tree["model"].items()}
    torch.save({"live": tree["model"], "ema": averaged, "opt": tree["optimizer"]}, path)
    assert "Give --weights" in refusal(capsys, path)
    assert_same_run(convert(path, weights="live", order="model", clip=None), live)
    torch.save(tree["optimizer"], path)
    torch.save(tree["model"], path.with_name("model.pt"))
    assert "their file" in refusal(capsys, path)
    assert_same_run(
        convert(path, weights=path.with_name("model.pt"), order="model", clip=None), live
    )
    assert "no optimizer's state_dict" in refusal(capsys, path.with_name("model.pt"))


def test_an_unknown_optimizer_is_refused(path, capsys):
    model = network()
    train(model, optimizer := optim.Rprop(model.parameters()))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    assert "none that we know" in refusal(capsys, path)


def test_what_the_pickle_names_is_not_called(path):
    class Touches:
        def __reduce__(self):
            return open, (str(path.with_name("touched")), "w")

    live = saved(path, args=Touches(), whole=network())
    assert_same_run(convert(path, order="model", clip=None), live)
    assert not path.with_name("touched").exists()


def test_a_damaged_file_gets_one_line_and_no_output(path, capsys):
    saved(path)
    whole = path.read_bytes()
    for size in (0, 3, 200, len(whole) // 2, len(whole) - 100):
        path.write_bytes(whole[:size])
        assert "truncated" in refusal(capsys, path)
    path.write_bytes(whole)
    with zipfile.ZipFile(path) as archive:
        parts = [archive.read(f"last/{name}") for name in ("data.pkl", "data/0", "data/20")]
    for part in parts:
        path.write_bytes(whole.replace(part, part[:-1] + bytes([part[-1] ^ 1])))
        assert "fails its checksum" in refusal(capsys, path, *IN_ORDER)
    assert "no such file" in refusal(capsys, path.with_name("absent"))
    assert "no checkpoint's folder" in refusal(capsys, path.parent / "refused")


def test_it_shows_progress_and_holds_few_tensors_at_once(path, capsys, monkeypatch):
    model = nn.ParameterList(torch.rand(256, 1024) for _ in range(8))
    optimizer = optim.AdamW(model.parameters())
    sum(p.sum() for p in model).backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    monkeypatch.setattr(progress, "PATIENCE", 0)
    tracemalloc.start()
    convert(path, path.with_name("out"), order="model", clip=None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2.5 * model[0].nbytes < path.stat().st_size / 9
    assert "writing: 23 of 24" in capsys.readouterr().err


def test_it_needs_no_framework(path):
    saved(path)
    code = "import sys, lion_conformance as c; c.convert(sys.argv[1], order='model').recipe; "
    code += "assert not {'torch', 'jax', 'keras'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code, path], check=True)


@pytest.mark.parametrize("flat", [False, True])
def test_a_distributed_checkpoint(tmp_path, capsys, flat):
    model, folder = network(), tmp_path / "step"
    optimizer = optim.AdamW(decay_groups(model))
    train(model, optimizer, scheduler := warm_cosine(optimizer))
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    weights, state = get_state_dict(model, optimizer, options=options)
    app = {"model": weights, "optim": state, "lr_scheduler": scheduler.state_dict()}
    dcp.save({"app": app}, checkpoint_id=folder)
    snap = convert(folder, clip=None)
    assert_same_run(snap, lion_torch.snapshot(optimizer, model, scheduler))
    assert snap.recipe.no_decay == NoDecay(max_rank=1)

    (shard,) = folder.glob("*.distcp")
    shard.write_bytes(shard.read_bytes()[:-1000])
    assert "truncated" in refusal(capsys, folder)
    shard.rename(folder / "other.distcp")
    assert f"{shard.name} is missing" in refusal(capsys, folder)
    (folder / ".metadata").unlink()
    assert "was not finished" in refusal(capsys, folder)


def test_a_plateau_has_the_settings_of_the_live_one(path):
    model = network()
    optimizer = optim.AdamW(decay_groups(model), lr=0.01)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.25, patience=7)
    train(model, optimizer)
    scheduler.step(1.0)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    torch.save({name: part.state_dict() for name, part in parts.items()}, path)
    with pytest.warns(UserWarning, match="follows a metric"):
        found = convert(path, order="model", clip=None)
    assert (
        found._header.scheduler
        == lion_torch.snapshot(optimizer, model, scheduler)._header.scheduler
    )
    optimizer = optim.AdamW(decay_groups(model), lr=0.01)
    with pytest.warns(UserWarning, match="patience"):
        lion_torch.restore(found, optimizer, model, lr_scheduler.ReduceLROnPlateau(optimizer))
