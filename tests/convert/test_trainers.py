"""`convert` on what Hugging Face's Trainer and Lightning save."""

import shutil

import lightning
import peft
import pytest
import torch
import transformers

import lion_torch
from lion_conformance import convert
from lion_core import Clip, Schedule
from tests.convert import hugging_face
from tests.convert.support import (
    assert_goes_on,
    assert_same_run,
    decay_groups,
    loss_of,
    network,
    refusal,
)

slow = pytest.mark.slow


def live_snapshot(trainer):
    limit = trainer.args.max_grad_norm
    clip = Clip(global_norm=limit) if limit else None
    return lion_torch.snapshot(trainer.optimizer, trainer.model, trainer.lr_scheduler, clip=clip)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"lr_scheduler_type": "cosine", "warmup_steps": 2}),
        pytest.param("llama", {"warmup_steps": 0.3, "gradient_accumulation_steps": 2}, marks=slow),
        pytest.param("resnet", {"lr_scheduler_type": "constant", "max_grad_norm": 0}, marks=slow),
        pytest.param("bert", {"lr_scheduler_type": "polynomial"}, marks=slow),
        pytest.param("t5", {"optim": "adamw_torch"}, marks=slow),
        pytest.param("vit", {"optim": "rmsprop"}, marks=slow),
        pytest.param("mixtral", {}, marks=slow),
        pytest.param("gpt2", {"optim": "sgd"}, marks=slow),
        pytest.param("gpt2", {"optim": "adagrad"}, marks=slow),
    ],
)
def test_a_trainers_folder(tmp_path, name, options):
    trainer = hugging_face.trained(hugging_face.model(name), tmp_path, 4, **options)
    snap, live = convert(tmp_path / "checkpoint-4"), live_snapshot(trainer)
    assert_same_run(snap, live)
    assert snap.recipe == live.recipe


@slow
def test_a_trainer_with_frozen_tensors_and_weights_in_shards(tmp_path, capsys):
    model, folder = hugging_face.model("llama"), tmp_path / "checkpoint-2"
    model.model.layers[0].requires_grad_(False)
    trainer = hugging_face.trained(model, tmp_path, 2)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="4KB")
    assert "Give --names" in refusal(capsys, folder)
    names = [name for name, p in model.named_parameters() if p.requires_grad]
    assert_same_run(snap := convert(folder, names=names), live_snapshot(trainer))
    assert len(snap.untrained) == 9


def test_a_trainer_of_a_plain_module_and_its_partial_folders(tmp_path, capsys):
    class Plain(torch.nn.Sequential):
        def forward(self, input_ids, labels):
            return {"loss": super().forward(input_ids).square().mean()}

    layers = [torch.nn.Linear(4, 4) for _ in range(11)]
    model = Plain(torch.nn.Embedding(hugging_face.VOCABULARY, 4), *layers, torch.nn.LayerNorm(4))
    trainer, folder = hugging_face.trained(model, tmp_path, 2), tmp_path / "checkpoint-2"
    assert "Give --names" in refusal(capsys, folder)
    names = [name for name, _ in model.named_parameters()]
    assert_same_run(convert(folder, names=names), live_snapshot(trainer))

    with pytest.raises(ValueError, match=r"is part of .*checkpoint-2"):
        convert(folder, folder / "model.safetensors", names=names)
    for _ in range(2):
        convert(folder, folder / "run.safetensors", names=names)

    assert "this holds 'checkpoint-2'" in refusal(capsys, tmp_path)
    needed = ["optimizer.pt", "scheduler.pt", "trainer_state.json", "training_args.bin"]
    for name in [*needed, "model.safetensors"]:
        file = shutil.copytree(folder, tmp_path / f"without {name[:9]}") / name
        file.write_bytes(file.read_bytes()[:-50])
        assert name in refusal(capsys, file.parent)
        file.unlink()
        assert name in refusal(capsys, file.parent)


class Module(lightning.LightningModule):
    def __init__(self, interval):
        super().__init__()
        self.save_hyperparameters()
        self.net = network()

    def training_step(self, batch):
        return loss_of(self.net)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(decay_groups(self), 0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": self.hparams.interval}]


def fitted(folder, interval, callbacks=()):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"accelerator": "cpu", "default_root_dir": folder, "gradient_clip_val": 0.5}
    trainer = lightning.Trainer(max_epochs=4, callbacks=list(callbacks), **options, **quiet)
    trainer.fit(module := Module(interval), torch.utils.data.DataLoader(range(2)))
    trainer.save_checkpoint(path := folder / "last.ckpt")
    run = trainer.optimizers[0], module, trainer.lr_scheduler_configs[0].scheduler
    return path, lion_torch.snapshot(*run, clip=Clip(global_norm=0.5))


def test_a_lightning_checkpoint(tmp_path):
    path, live = fitted(tmp_path, "step")
    assert_same_run(snap := convert(path, order="model", clip=Clip(global_norm=0.5)), live)
    assert snap.recipe.schedule == Schedule("staircase", rate=0.5, timescale=3)
    (own,) = tmp_path.glob("checkpoints/*.ckpt")
    assert_same_run(convert(own, order="model", clip=Clip(global_norm=0.5)), live)


def test_a_scheduler_that_counts_epochs_is_asked_for(tmp_path):
    path, _ = fitted(tmp_path, "epoch")
    with pytest.warns(UserWarning, match="took 4 steps in 8 updates.*give --schedule"):
        convert(path, order="model", clip=None)
    schedule = Schedule("staircase", rate=0.5, timescale=6)
    assert convert(path, order="model", schedule=schedule, clip=None).recipe.schedule == schedule


def test_lightnings_average_is_not_taken_for_the_trained_weights(tmp_path, capsys):
    _, plain = fitted(tmp_path / "plain", "step")
    after, averaged = fitted(tmp_path, "step", [lightning.pytorch.callbacks.WeightAveraging()])
    (during,) = tmp_path.glob("checkpoints/*.ckpt")
    snap = convert(during, order="model", clip=Clip(global_norm=0.5))
    assert_same_run(snap, plain)
    assert snap._header.averages.count == 8
    for name, weight in averaged.weights.items():
        assert (snap.averages[name] == weight).all()
        assert (snap.weights[name] != weight).any()
    assert "only averaged weights" in refusal(capsys, after, "--order", "model")


def own_cosine(model):
    optimizer = torch.optim.AdamW(sorted_parameters(model), 0.01)
    return optimizer, transformers.get_cosine_schedule_with_warmup(optimizer, 0, 10)


def sorted_parameters(model):
    return [p for _, p in sorted(model.named_parameters())]


def test_a_trainer_that_was_given_an_optimizer_and_a_scheduler(tmp_path, capsys):
    """Half way, a cosine crosses the line that the Trainer's arguments name."""
    model, folder = hugging_face.model("gpt2"), tmp_path / "checkpoint-5"
    hugging_face.trained(model, tmp_path, 10, {"optimizers": own_cosine(model)}, save_steps=5)
    assert "Give --names" in refusal(capsys, folder)
    names = [sorted(name for name, _ in model.named_parameters())]
    with pytest.warns(UserWarning, match="fit both linear and cosine.*give --schedule"):
        assert not convert(folder, names=names)._header.schedules
    cosine = Schedule("cosine", 10)
    assert convert(folder, names=names, schedule=cosine).recipe.schedule == cosine


def test_a_users_optimizer_need_not_keep_the_models_order(tmp_path, capsys):
    model, folder = hugging_face.model("gpt2"), tmp_path / "checkpoint-2"
    own = {"optimizers": (torch.optim.AdamW(model.parameters(), 0.02), None)}
    trainer = hugging_face.trained(model, tmp_path, 2, own)
    assert "give --order model" in refusal(capsys, folder)
    assert_same_run(convert(folder, order="model"), live_snapshot(trainer))


def test_the_schedule_is_checked_against_the_logged_lrs(tmp_path, monkeypatch):
    def cosine(name, optimizer, num_warmup_steps, num_training_steps, **_):
        return transformers.get_scheduler("cosine", optimizer, num_warmup_steps, num_training_steps)

    monkeypatch.setattr(transformers.trainer, "get_scheduler", cosine)
    hugging_face.trained(hugging_face.model("gpt2"), tmp_path, 10, save_steps=5, logging_steps=5)
    with pytest.warns(UserWarning, match="linear one, which lacks the lr 0.00654508 of step 5"):
        assert not convert(tmp_path / "checkpoint-5")._header.schedules


@pytest.mark.filterwarnings("error::UserWarning:tests")
@pytest.mark.parametrize("name", ["llama", pytest.param("resnet", marks=slow)])
def test_the_trainers_adafactor_goes_on(tmp_path, name):
    options = {"optim": "adafactor", "save_steps": 3, "logging_steps": 1, "warmup_steps": 2}
    trainer = hugging_face.trained(hugging_face.model(name), tmp_path, 6, **options)
    snap = convert(tmp_path / "checkpoint-3")
    assert_goes_on(snap, hugging_face.model(name), hugging_face.loss, trainer.model.state_dict())


@slow
@pytest.mark.parametrize(("bits", "share"), [(8, 0.03), (4, 0.3)])
def test_torchaos_adamw_goes_on(tmp_path, bits, share):
    """Ours goes on in float32, so the runs part by what torchao rounds away."""
    wide = {"intermediate_size": 256, "num_hidden_layers": 1}
    options = {"optim": f"adamw_torch_{bits}bit", "save_steps": 3, "logging_steps": 1}
    with torch.compiler.set_stance("force_eager"):
        trainer = hugging_face.trained(hugging_face.model("llama", **wide), tmp_path, 6, **options)
    goal, last = trainer.model.state_dict(), convert(tmp_path / "checkpoint-6")
    for slot in ("exp_avg", "exp_avg_sq"):
        held = trainer.optimizer.state[trainer.model.model.layers[0].mlp.up_proj.weight][slot]
        assert (
            last._slot(slot)["model.layers.0.mlp.up_proj.weight"] == held.dequantize().numpy()
        ).all()
    snap = convert(tmp_path / "checkpoint-3")
    assert_goes_on(snap, hugging_face.model("llama", **wide), hugging_face.loss, goal, share)


ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
ADAPTERS = {
    "lora": ("llama", {"target_modules": ATTENTION, "task_type": "CAUSAL_LM"}),
    "dora": ("llama", {"target_modules": "all-linear", "use_dora": True}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "q_proj", "o_proj"]}),
    "head": ("llama", {"target_modules": ATTENTION, "modules_to_save": ["lm_head"]}),
    "t5": ("t5", {"target_modules": ["q", "v"], "task_type": "SEQ_2_SEQ_LM"}),
}


def adapted(kind, base=None, config=peft.LoraConfig):
    name, options = ADAPTERS[kind]
    model = hugging_face.model(name, dropout_rate=0.0)
    if base:
        model.save_pretrained(base)
        model = type(model).from_pretrained(base)
    return peft.get_peft_model(model, config(r=4, **options)).train()


@pytest.mark.filterwarnings("error:.*give --")
@pytest.mark.parametrize("has_base", [False, True])
@pytest.mark.parametrize("kind", ["lora", *(pytest.param(x, marks=slow) for x in [*ADAPTERS][1:])])
def test_an_adapter_goes_on_without_names(tmp_path, kind, has_base):
    """Its order comes from the base model's configuration, or else from its values."""
    base = tmp_path / "base" if has_base else None
    optim = "adafactor" if has_base and kind == "lora" else "adamw_torch"
    trainer = hugging_face.trained(adapted(kind, base), tmp_path, 6, save_steps=3, optim=optim)
    snap = convert(tmp_path / "checkpoint-3")
    assert_goes_on(snap, adapted(kind, base), hugging_face.loss, trainer.model.state_dict())


@slow
def test_an_adapter_whose_order_nothing_shows_is_asked_for(tmp_path, capsys):
    hugging_face.trained(adapted("lora"), tmp_path, 2, optim="adafactor")
    assert "Give --names" in refusal(capsys, tmp_path / "checkpoint-2")
