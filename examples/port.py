"""Move a digits network from PyTorch to JAX in mid-run, with stock AdamW on both sides."""

import tempfile
from pathlib import Path

import digits
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import lion_core
import lion_jax
import lion_torch

LR, DECAY = 0.01, 0.1
WARMUP, MOVE, STEPS = 10, 30, 60


class Network(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = torch.nn.Conv2d(1, 4, 3)
        self.wide = torch.nn.Linear(4 * 6 * 6, 32)
        self.square = torch.nn.Linear(32, 32)
        self.norm = torch.nn.LayerNorm(32)
        self.head = torch.nn.Linear(32, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.conv(images.view(-1, 1, 8, 8)).tanh().flatten(1)
        return self.head(self.norm(self.square(self.wide(x).tanh())))


def jax_logits(params: list[dict], images: jax.Array) -> jax.Array:
    """The same network, with channels last and layers that have no names."""
    conv, wide, square, norm, head = params
    axes = ("NHWC", "HWIO", "NHWC")
    x = images.reshape(-1, 8, 8, 1)
    x = jax.lax.conv_general_dilated(x, conv["w"], (1, 1), "VALID", dimension_numbers=axes)
    x = jnp.tanh(x + conv["b"]).reshape(len(x), -1)
    x = jnp.tanh(x @ wide["w"] + wide["b"]) @ square["w"] + square["b"]
    x = jax.nn.standardize(x, epsilon=1e-5) * norm["w"] + norm["b"]
    return x @ head["w"] + head["b"]


def port_weights(model: Network) -> list[dict]:
    """The part that you write, because only you know the two models."""
    layouts = {
        "conv": lambda w: w.permute(2, 3, 1, 0),
        "wide": lambda w: w.view(32, 4, 6, 6).permute(2, 3, 1, 0).reshape(-1, 32),
        "square": lambda w: w.T,
        "norm": lambda w: w,
        "head": lambda w: w.T,
    }
    layers = [
        {"w": layouts[n](layer.weight), "b": layer.bias} for n, layer in model.named_children()
    ]
    return jax.tree.map(lambda x: jnp.array(x.detach().numpy().copy()), layers)


def train_in_torch(batches: list, path: Path) -> tuple[list[dict], list[dict]]:
    """Save a snapshot at the move. Returns the ported weights at the move, and at the end."""
    torch.manual_seed(0)
    model = Network()
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=DECAY)
    phases = [
        torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=WARMUP),
        torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS - WARMUP),
    ]
    scheduler = torch.optim.lr_scheduler.SequentialLR(optimizer, phases, [WARMUP])
    for step, (images, labels) in enumerate(batches):
        if step == MOVE:
            lion_torch.snapshot(optimizer, model, scheduler).save(path)
            at_the_move = port_weights(model)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            model(torch.tensor(images)), torch.tensor(labels)
        ).backward()
        optimizer.step()
        scheduler.step()
    return at_the_move, port_weights(model)


def finish_in_jax(batches: list, params: list[dict], path: Path) -> dict[str, list[dict]]:
    """The final weights with the snapshot's state, and with a fresh optimizer."""
    schedule = optax.warmup_cosine_decay_schedule(0.1 * LR, LR, WARMUP, STEPS)
    optimizer = optax.adamw(schedule, weight_decay=DECAY)
    fresh = optimizer.init(params)

    rule = lion_core.AdamW(weight_decay=DECAY, like="optax")
    snap = lion_core.Snapshot.load(path)
    restored, params = lion_jax.restore(snap, fresh, params, rule, learning_rate=schedule)

    def loss(params, images, labels):
        logits = jax_logits(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def step(params, state, images, labels):
        updates, state = optimizer.update(jax.grad(loss)(params, images, labels), state, params)
        return optax.apply_updates(params, updates), state

    ends = {}
    for name, state in {"with the snapshot": restored, "with the weights alone": fresh}.items():
        ends[name] = params
        for images, labels in batches:
            ends[name], state = step(ends[name], state, images, labels)
    return ends


def distance(a: list[dict], b: list[dict]) -> float:
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return float(np.linalg.norm(np.concatenate([np.subtract(x, y).ravel() for x, y in pairs])))


def main() -> None:
    images, labels, _, _ = digits.load()
    rows = np.random.default_rng(0).integers(len(images), size=(STEPS, 64))
    batches = [(images[batch], labels[batch]) for batch in rows]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run.safetensors"
        at_the_move, never_moved = train_in_torch(batches, path)
        ends = finish_in_jax(batches[MOVE:], at_the_move, path)

    print("Distance from the run that stayed in PyTorch, relative to its travel since the move:")
    for name, end in ends.items():
        print(f"  {name}: {distance(end, never_moved) / distance(at_the_move, never_moved):.1e}")


if __name__ == "__main__":
    main()
