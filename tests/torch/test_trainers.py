"""Lightning and Hugging Face's Trainer."""

import lightning
import pytest
import torch
import transformers

import lion_core
import lion_torch
from examples import finetune_gpt2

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
    def model():
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
        return transformers.GPT2LMHeadModel(config).to(dtype)

    tokens = torch.arange(8 * 12).reshape(8, 12) % 50
    whole = finetune_gpt2.train(model(), tokens, tmp_path / "a", steps=6)
    halfway = tmp_path / "a" / "checkpoint-3"
    resumed = finetune_gpt2.train(model(), tokens, tmp_path / "b", steps=6, resume=halfway)
    assert not torch.equal(whole.lm_head.weight, model().lm_head.weight)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
