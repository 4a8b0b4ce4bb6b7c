"""How 8-bit slots train beside float32's: `python -m benchmarks.int8_training`.

It prints two tables: the distance between the two after 60 noisy steps, and the held-out loss of a
small GPT on the prose of Python's language reference, which comes with Python.
"""

import argparse
import statistics
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor, nn

import lion_torch
from lion_core import AdamW, Clip, Lion, NoDecay, Rule, Schedule
from lion_core._define.registry import BUILT_IN
from lion_core._util.progress import progress

from .report import table

_WIDTH, _LAYERS, _HEADS, _CONTEXT, _BATCH = 64, 2, 4, 32, 16
_NOISY_STEPS, _NOISY_SHAPE = 60, (128, 256)


def distance(rule: Rule, spread: float) -> float:
    """Between the ends of the two runs, over float32's way from the start.

    The gradients are pure noise. The logarithm of each element's scale has this standard deviation.
    """
    random = np.random.default_rng(0)
    start, scales = random.normal(size=(2, *_NOISY_SHAPE)).astype(np.float32)
    grads = np.exp(spread * scales) * random.normal(size=(_NOISY_STEPS, *_NOISY_SHAPE))
    ends = []
    for each in (rule, rule._with(slot_dtype="int8")):
        param, state = start, each.init(start)
        for grad in grads.astype(np.float32):
            param, state = each.step(param, grad, state)
        ends.append(param)
    return float(np.linalg.norm(ends[1] - ends[0]) / np.linalg.norm(ends[0] - start))


class _Gpt(nn.Module):
    """Over bytes."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, _WIDTH), nn.Embedding(_CONTEXT, _WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                _WIDTH, _HEADS, 4 * _WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(_LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 256))
        for embedding in (self.tokens, self.places):
            nn.init.normal_(embedding.weight, std=0.3)

    def forward(self, rows: Tensor) -> Tensor:
        """The loss of rows that are one byte longer than the context."""
        x = self.tokens(rows[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(_CONTEXT)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), rows[:, 1:].flatten())


def _texts() -> tuple[Tensor, Tensor]:
    """To train on, and every twentieth paragraph to hold out. None comes twice."""
    paragraphs = (" ".join(x.split()) for text in topics.values() for x in text.split("\n\n"))
    unique = list(dict.fromkeys(paragraphs))
    parts = ([x for at, x in enumerate(unique) if at % 20], unique[::20])
    training, held_out = (torch.tensor(list("\n".join(part).encode())) for part in parts)
    return training, held_out


def final_loss(rule: Rule, seed: int, steps: int) -> float:
    """In nats for each held-out byte. The seed decides the first weights and the batches."""
    torch.manual_seed(seed)
    model, (training, held_out) = _Gpt(), _texts()
    schedule = Schedule("cosine", steps, warmup_steps=steps // 20)
    rule = rule._with(schedule=schedule, clip=Clip(global_norm=1.0), no_decay=NoDecay(max_rank=1))
    optimizer = lion_torch.from_rule(rule, model.named_parameters())
    rows = training.unfold(0, _CONTEXT + 1, 1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(rows[torch.randint(len(rows), (_BATCH,))]).backward()
        optimizer.step()
    with torch.no_grad():
        return model(held_out.unfold(0, _CONTEXT + 1, _CONTEXT)).item()


def _distances() -> str:
    momentum = {"SGD": {"momentum": 0.9}, "Adafactor": {"momentum": 0.9}}
    rules = [kind(**momentum.get(name, {})) for name, kind in BUILT_IN.items()]
    rows = [[x._name, *(f"{distance(x, spread):.3f}" for spread in (0, 1))] for x in rules]
    return table(["Rule", "Equal scales", "Log-normal scales"], rows)


def _losses(seeds: int, steps: int) -> str:
    rules = Lion(1e-3, weight_decay=0.3), AdamW(6e-3, weight_decay=0.1)
    rows = []
    for rule in (x._with(slot_dtype=dtype) for x in rules for dtype in ("float32", "int8")):
        losses = [final_loss(rule, seed, steps) for seed in progress(range(seeds), "training")]
        figures = ", ".join(f"{loss:.3f}" for loss in losses), f"{statistics.mean(losses):.3f}"
        rows.append([rule._name, rule.slot_dtype, *figures])
    return table(["Rule", "Slots", "Loss by seed", "Mean"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.int8_training", description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    print(_distances(), _losses(options.seeds, options.steps), sep="\n\n")
