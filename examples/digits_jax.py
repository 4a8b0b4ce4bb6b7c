"""Train a small network on scikit-learn's digits with Lion, in JAX."""

import digits
import jax
import jax.numpy as jnp
import numpy as np
import optax

import lion_jax
from lion_core import NoDecay, Schedule

STEPS = 1000
BATCH = 64


def dense(rng: np.random.Generator, inputs: int, outputs: int) -> dict[str, jax.Array]:
    kernel = rng.normal(scale=inputs**-0.5, size=(inputs, outputs))
    return {"kernel": jnp.asarray(kernel, jnp.float32), "bias": jnp.zeros(outputs)}


def logits(params: dict, images: jax.Array) -> jax.Array:
    hidden = jax.nn.relu(images @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    return hidden @ params["output"]["kernel"] + params["output"]["bias"]


def loss(params: dict, images: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, images), labels).mean()


def main() -> None:
    train_x, train_y, test_x, test_y = digits.load()
    rng = np.random.default_rng(0)
    params = {"hidden": dense(rng, 64, 128), "output": dense(rng, 128, 10)}
    optimizer = lion_jax.lion(
        learning_rate=1e-2,
        weight_decay=0.1,
        schedule=Schedule("cosine", STEPS, warmup_steps=30),
        no_decay=NoDecay(max_rank=1),
    )
    state = optimizer.init(params)

    @jax.jit
    def step(params, state, images, labels):
        updates, state = optimizer.update(jax.grad(loss)(params, images, labels), state, params)
        return optax.apply_updates(params, updates), state

    for _ in range(STEPS):
        batch = rng.choice(len(train_x), BATCH, replace=False)
        params, state = step(params, state, train_x[batch], train_y[batch])

    accuracy = np.mean(np.argmax(logits(params, test_x), axis=1) == test_y)
    print(f"held-out accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
