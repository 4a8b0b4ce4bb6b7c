"""Lightning and Hugging Face's Trainer."""

from functools import partial

import accelerate
import lightning
import pytest
import torch
import transformers

import lion_core
import lion_torch
from examples import finetune_gpt2
from tests.support.pages import TRAINER_PAGE, run_examples

RULE = lion_core.Lion(lr=0.01, weight_decay=0.1, schedule=lion_core.Schedule("linear", 8))
BATCHES = list(torch.randn(4, 5, 3, generator=torch.Generator().manual_seed(0)))


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(3, 2)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return lion_torch.from_rule(RULE, self.parameters())


@pytest.mark.filterwarnings("ignore")
def test_lightning_with_accumulation_clipping_and_a_resume(tmp_path):
    def fit(epochs, checkpoint=None):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            accumulate_grad_batches=2,
            gradient_clip_val=0.1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        loader = torch.utils.data.DataLoader(BATCHES, batch_size=None)
        trainer.fit(model := Model(), loader, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return model

    fit(1)
    resumed = fit(3, tmp_path / "last.ckpt")

    plain = Model()
    optimizer = plain.configure_optimizers()
    for index, batch in enumerate(BATCHES * 3):
        (plain.training_step(batch) / 2).backward()
        if index % 2:
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(resumed.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_hugging_face_example_resumes_exactly(tmp_path, dtype):
    model = partial(small_gpt2, dtype)
    tokens = torch.arange(8 * 12).reshape(8, 12) % 50
    whole = finetune_gpt2.train(model(), tokens, tmp_path / "a", steps=6)
    halfway = tmp_path / "a" / "checkpoint-3"
    resumed = finetune_gpt2.train(model(), tokens, tmp_path / "b", steps=6, resume=halfway)
    assert not torch.equal(whole.lm_head.weight, model().lm_head.weight)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def small_gpt2(dtype=torch.bfloat16):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config).to(dtype)


def fine_tune(model, folder, in_backward, resume=None, **arguments):
    """Returns how many steps found a gradient. An epoch has 5 batches."""
    optimizer = lion_torch.optim.AdamW(model.parameters(), 0.01, slot_dtype="int8")
    found = []
    optimizer.register_step_pre_hook(
        lambda *_: found.append(any(x.grad is not None for x in model.parameters()))
    )
    if in_backward:
        lion_torch.step_in_backward(optimizer)
    arguments |= {"max_steps": 4, "save_steps": 2, "warmup_steps": 1, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=2, **arguments)
    rows = [{"input_ids": x, "labels": x} for x in torch.arange(10 * 6).view(10, 6) % 50]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, optimizers=(optimizer, None)
    )
    trainer.train(resume and str(resume))
    return sum(found)


@pytest.mark.filterwarnings("error:this code reads")
@pytest.mark.parametrize("passes", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_hugging_face_steps_in_backward(tmp_path, passes):
    models = [small_gpt2() for _ in range(3)]
    arguments = {"max_grad_norm": 0, "gradient_accumulation_steps": passes}
    for model in models if passes == 1 else ():
        model.activation_checkpointing_enable()
    assert fine_tune(models[0], tmp_path / "a", False, **arguments) == 4
    assert fine_tune(models[1], tmp_path / "b", True, **arguments) == passes - 1  # A short one.
    fine_tune(models[2], tmp_path / "c", True, tmp_path / "b" / "checkpoint-2", **arguments)
    for model in models[1:]:
        torch.testing.assert_close(model.state_dict(), models[0].state_dict(), rtol=0, atol=0)


def test_hugging_faces_default_clip_is_refused_before_a_step_in_backward(tmp_path):
    with pytest.raises(ValueError, match=r"max_grad_norm=1\.0.*Set max_grad_norm=0"):
        fine_tune(model := small_gpt2(), tmp_path, True)
    torch.testing.assert_close(model.state_dict(), small_gpt2().state_dict(), rtol=0, atol=0)


def test_accelerates_clip_is_refused_after_a_step_in_backward():
    accelerator, model = accelerate.Accelerator(cpu=True), Model()
    with lion_torch.step_in_backward(accelerator.prepare(model.configure_optimizers())):
        accelerator.backward(model.training_step(BATCHES[0]))
        with pytest.raises(RuntimeError, match="cannot be clipped"):
            accelerator.clip_grad_norm_(model.parameters(), 1.0)


@pytest.mark.filterwarnings("ignore")
def test_lightning_steps_in_backward():
    class Early(Model):
        def configure_optimizers(self):
            lion_torch.step_in_backward(optimizer := super().configure_optimizers())
            return optimizer

        def on_before_optimizer_step(self, optimizer):
            assert self.layer.weight.grad is None
            with pytest.raises(RuntimeError, match="cannot drop this step"):
                self.optimizers().zero_grad()

    def fit(model, **arguments):
        lightning.Trainer(
            accelerator="cpu", max_epochs=2, accumulate_grad_batches=2, barebones=True, **arguments
        ).fit(model, torch.utils.data.DataLoader(BATCHES, batch_size=None))
        return model.state_dict()

    torch.testing.assert_close(fit(Early()), fit(Model()), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"gradient_clip_val=0\.1"):
        fit(model := Early(), gradient_clip_val=0.1)
    torch.testing.assert_close(model.state_dict(), Model().state_dict(), rtol=0, atol=0)


def test_the_guide_to_less_memory(tmp_path, capsys):
    run_examples(TRAINER_PAGE, tmp_path, capsys)
