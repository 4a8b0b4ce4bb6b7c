"""`convert` on what Hugging Face's Trainer and Lightning save."""

import shutil

import lightning
import pytest
import torch

import lion_torch
from lion_conformance import convert
from lion_core import Clip, Schedule
from tests.convert import hugging_face
from tests.convert.support import assert_same_run, decay_groups, loss_of, network, refusal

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


def fitted(folder, interval):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"accelerator": "cpu", "default_root_dir": folder, "gradient_clip_val": 0.5}
    trainer = lightning.Trainer(max_epochs=4, **options, **quiet)
    trainer.fit(module := Module(interval), torch.utils.data.DataLoader(range(2)))
    trainer.save_checkpoint(path := folder / "last.ckpt")
    run = trainer.optimizers[0], module, trainer.lr_scheduler_configs[0].scheduler
    return path, lion_torch.snapshot(*run, clip=Clip(global_norm=0.5))


def test_a_lightning_checkpoint(tmp_path):
    path, live = fitted(tmp_path, "step")
    assert_same_run(snap := convert(path, clip=Clip(global_norm=0.5)), live)
    assert snap.recipe.schedule == Schedule("staircase", rate=0.5, timescale=3)
    (own,) = tmp_path.glob("checkpoints/*.ckpt")
    assert_same_run(convert(own, clip=Clip(global_norm=0.5)), live)


def test_a_scheduler_that_counts_epochs_is_asked_for(tmp_path):
    path, _ = fitted(tmp_path, "epoch")
    with pytest.warns(UserWarning, match="took 4 steps in 8 updates.*give --schedule"):
        convert(path, clip=None)
    schedule = Schedule("staircase", rate=0.5, timescale=6)
    assert convert(path, schedule=schedule, clip=None).recipe.schedule == schedule
