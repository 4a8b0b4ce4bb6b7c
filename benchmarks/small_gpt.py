"""A small GPT, trained on the prose of Python's language reference, which comes with Python."""

from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

_HEADS, _CONTEXT, _BATCH = 4, 32, 16


class Gpt(nn.Module):
    """By default over bytes."""

    def __init__(
        self, width: int = 64, layers: int = 2, vocabulary: int = 256, context: int = _CONTEXT
    ) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, _HEADS, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))
        for embedding in (self.tokens, self.places):
            nn.init.normal_(embedding.weight, std=0.3)

    def forward(self, rows: Tensor) -> Tensor:
        """The loss of rows that are at most one token longer than the context."""
        length = rows.shape[1] - 1
        x = self.tokens(rows[:, :-1]) + self.places.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, dtype=x.dtype)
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
