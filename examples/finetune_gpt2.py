"""Fine-tune distilgpt2 with Lion in Hugging Face's Trainer, and resume from halfway.

Usage: python examples/finetune_gpt2.py [TEXT_FILE]. Without a file it learns some Python source.
Needs `pip install transformers accelerate`, and downloads the model.
"""

import inspect
import sys
import tempfile
import textwrap
from pathlib import Path

import torch
import transformers

import lion_torch
from lion_core import NoDecay

MODEL, STEPS, LENGTH = "distilbert/distilgpt2", 12, 32


def train(
    model: torch.nn.Module,
    tokens: torch.Tensor,
    folder: Path,
    steps: int,
    resume: Path | None = None,
) -> torch.nn.Module:
    """Train on rows of tokens, with a checkpoint halfway. The Trainer adds its own scheduler."""
    optimizer = lion_torch.Lion(
        model.parameters(), lr=2e-5, weight_decay=0.1, no_decay=NoDecay(max_rank=1)
    )
    arguments = transformers.TrainingArguments(
        output_dir=str(folder),
        max_steps=steps,
        save_steps=steps // 2,
        logging_steps=steps // 2,
        per_device_train_batch_size=2,
        dataloader_pin_memory=False,
        report_to="none",
    )
    examples = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=examples, optimizers=(optimizer, None)
    )
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return model


def main() -> None:
    text = Path(sys.argv[1]).read_text("utf-8-sig") if sys.argv[1:] else inspect.getsource(textwrap)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(text)["input_ids"])
    if len(ids) < LENGTH:
        sys.exit(f"the text has {len(ids)} tokens, and needs at least {LENGTH}")
    tokens = ids.unfold(0, LENGTH, LENGTH)

    def pretrained() -> torch.nn.Module:
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL)

    @torch.no_grad()
    def loss(model: torch.nn.Module) -> float:
        sample = tokens[:8].to(model.device)
        return model.eval()(sample, labels=sample).loss.item()

    with tempfile.TemporaryDirectory() as folder:
        whole = train(pretrained(), tokens, Path(folder), STEPS)
        halfway = Path(folder) / f"checkpoint-{STEPS // 2}"
        resumed = train(pretrained(), tokens, Path(folder), STEPS, resume=halfway)
    print(f"loss before: {loss(pretrained()):.3f}, after: {loss(whole):.3f}")
    same = all(map(torch.equal, whole.parameters(), resumed.parameters()))
    print(f"the resumed run ends with identical weights: {same}")


if __name__ == "__main__":
    main()
