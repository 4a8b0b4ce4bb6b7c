"""Train a small transformer to reverse its input with Muon: half in PyTorch, and half in JAX."""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch import nn

import lion_jax
import lion_torch
from lion_core import AdamW, Clip, Muon, Partition, Schedule, Snapshot

SYMBOLS, LENGTH, WIDTH, STEPS = 16, 8, 32, 60

RULE = Partition.muon(
    ["embed", "head"],
    Muon(lr=0.02, adjust_lr_fn="match_rms_adamw"),
    AdamW(lr=0.02),
    schedule=Schedule("cosine", STEPS, warmup_steps=5),
    clip=Clip(global_norm=1.0),
)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.embed_place = nn.Embedding(SYMBOLS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, SYMBOLS)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens) + self.embed_place.weight
        x = x + self.out(nn.functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1)))
        x = x + self.down(self.up(nn.functional.layer_norm(x, [WIDTH])).tanh())
        return self.head(nn.functional.layer_norm(x, [WIDTH]))


def jax_loss(params: dict, tokens: jax.Array) -> jax.Array:
    """The same model, with each kernel transposed."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    x = params["embed.weight"][tokens] + params["embed_place.weight"]
    q, k, v = jnp.split(dense("qkv", x), 3, -1)
    x = x + dense("out", jax.nn.softmax(q @ k.mT / WIDTH**0.5) @ v)
    x = x + dense("down", jnp.tanh(dense("up", jax.nn.standardize(x))))
    logits = dense("head", jax.nn.standardize(x))
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, ::-1]).mean()


def train_in_torch(batches: np.ndarray, path: Path) -> list[float]:
    """The whole run, with a snapshot halfway."""
    torch.manual_seed(0)
    model, losses = Transformer(), []
    optimizer = lion_torch.from_rule(RULE, model.named_parameters())
    for step, tokens in enumerate(torch.tensor(batches)):
        if step == STEPS // 2:
            lion_torch.snapshot(optimizer, model).save(path)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens).mT, tokens.flip(1))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def finish_in_jax(batches: np.ndarray, path: Path) -> list[float]:
    snap, losses = Snapshot.load(path), []
    params = {name: jnp.array(w if "embed" in name else w.T) for name, w in snap.weights.items()}
    optimizer = lion_jax.from_rule(RULE)
    state, params = lion_jax.restore(snap, optimizer.init(params), params, RULE)

    @jax.jit
    def step(params, state, tokens):
        loss, grads = jax.value_and_grad(jax_loss)(params, tokens)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    for tokens in batches:
        params, state, loss = step(params, state, tokens)
        losses.append(float(loss))
    return losses


def main() -> None:
    batches = np.random.default_rng(0).integers(SYMBOLS, size=(STEPS, 32, LENGTH))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run.safetensors"
        stayed = train_in_torch(batches, path)
        moved = finish_in_jax(batches[STEPS // 2 :], path)
    print(f"Loss at the start: {stayed[0]:.5f}")
    print(f"Loss at the move: {stayed[STEPS // 2]:.5f}")
    print(f"Final loss in PyTorch: {stayed[-1]:.5f}")
    print(f"Final loss in JAX: {moved[-1]:.5f}")


if __name__ == "__main__":
    main()
