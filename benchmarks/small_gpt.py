"""A small GPT, trained on the prose of Python's language reference, which comes with Python."""

from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

_WIDTH, _LAYERS, _HEADS, _CONTEXT, _BATCH = 64, 2, 4, 32, 16


class Gpt(nn.Module):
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
        mask = nn.Transformer.generate_square_subsequent_mask(_CONTEXT, dtype=x.dtype)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        logits = self.head(x).flatten(0, 1).float()
        return nn.functional.cross_entropy(logits, rows[:, 1:].flatten())


def _texts() -> tuple[Tensor, Tensor]:
    """To train on, and every twentieth paragraph to hold out. None comes twice."""
    paragraphs = (" ".join(x.split()) for text in topics.values() for x in text.split("\n\n"))
    unique = list(dict.fromkeys(paragraphs))
    parts = ([x for at, x in enumerate(unique) if at % 20], unique[::20])
    training, held_out = (torch.tensor(list("\n".join(part).encode())) for part in parts)
    return training, held_out


def train(
    build: Callable[[Gpt], torch.optim.Optimizer],
    seed: int,
    steps: int,
    dtype: torch.dtype = torch.float32,
) -> tuple[float, torch.optim.Optimizer]:
    """The held-out loss, in nats a byte. The seed decides the first weights and the batches."""
    torch.manual_seed(seed)
    model, (training, held_out) = Gpt().to(dtype), _texts()
    optimizer, rows = build(model), training.unfold(0, _CONTEXT + 1, 1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(rows[torch.randint(len(rows), (_BATCH,))]).backward()
        optimizer.step()
    with torch.no_grad():
        return model(held_out.unfold(0, _CONTEXT + 1, _CONTEXT)).item(), optimizer
