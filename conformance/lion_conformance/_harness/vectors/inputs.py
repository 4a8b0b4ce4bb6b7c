"""The hard inputs that every rule meets: in its golden vectors, and in `assert_conforms`."""

from collections.abc import Iterator

import numpy as np

from lion_core import Rule
from lion_core._util.dtypes import FORMATS

from ..._common.arrays import Tensors
from .layouts import suited
from .streams import SHAPES, Noise, Stream, random


def standard(rule: Rule, seed: str) -> Iterator[tuple[str, str, Stream]]:
    """Each stream with its name and the bug that it catches. All have a "weight" and a "bias"."""
    return ((name, catches, suited(rule, x)) for name, catches, x in _standard(rule, seed))


def _standard(rule: Rule, seed: str) -> Iterator[tuple[str, str, Stream]]:
    yield (
        "sign-changes",
        "Swapped or ignored betas, or weight decay in the wrong place.",
        random(seed),
    )
    yield (
        "changing-lr",
        "An lr that is read only once, or that scales the wrong side of a buffer.",
        random(seed).with_changing_lr(rule.lr),
    )
    yield (
        "near-ties",
        "A fused multiply-add or a reordered sum, which flips a sign where terms cancel.",
        _near_ties(seed, rule),
    )
    yield (
        "zeros",
        "sign(0) taken as 1 or -1, 0/0, or a tensor of zeros that never trains.",
        _zeros(seed),
    )
    yield (
        "tiny-gradients",
        "An eps on the wrong side of the root or of the bias correction.",
        random(seed, param_exponents=(-40, -4), grad_exponents=(-40, -10)),
    )
    yield (
        "large-norms",
        "A norm or ratio that is capped, or that overflows.",
        random(seed, param_exponents=(0, 10), grad_exponents=(5, 30)),
    )
    yield (
        "odd-shapes",
        "A kernel that skips its tail, or that mishandles a scalar.",
        random(seed, steps=2, shapes={"scalar": (), "weight": (2, 3, 1, 3), "bias": (1031,)}),
    )
    yield (
        "empty-tensor",
        "An empty tensor that raises an error, or disturbs its neighbours.",
        random(seed, steps=3, shapes={"empty": (0, 3), **SHAPES}),
    )
    yield (
        "subnormals",
        "Subnormal inputs or results that are not flushed to zero, or at the wrong threshold.",
        _subnormals(seed),
    )
    yield (
        "non-finite",
        "A NaN or infinity that is hidden, or that spreads to elements it should not reach.",
        non_finite(seed),
    )


def _zeros(seed: str) -> Stream:
    """Zeros as gradients (from the start, later on, and for a whole tensor) and as parameters."""
    stream = random(seed)
    stream.grads["weight"][0] = 0
    stream.grads["weight"][:, 0] = 0
    stream.grads["weight"][:, 1] = -0.0
    stream.grads["weight"][4:, 2] = 0
    stream.params["weight"][:, 0] = 0
    stream.params["bias"][...] = 0
    return stream


def _subnormals(seed: str) -> Stream:
    """Inputs, products and squares on either side of the smallest normal float32."""
    stream = random(seed, param_exponents=(-130, -118), grad_exponents=(-132, -116))
    squares = random(seed, grad_exponents=(-66, -56))
    stream.grads["weight"][:, :2] = squares.grads["weight"][:, :2]
    stream.params["weight"][4] = squares.params["weight"][4]
    stream.grads["weight"][3:, 3] = 0
    edge = FORMATS["float32"].tiny * np.array([1, -1, 1 - 2.0**-23, 1 + 2.0**-23, 2.0**-23, 2, 10])
    stream.params["bias"][...] = edge
    stream.grads["bias"][0] = edge[::-1]
    return stream


def non_finite(seed: str, dtype: str = "float32") -> Stream:
    """NaN, infinities and overflow: in one tensor's gradient at step 3, the other's at step 5."""
    stream = random(seed, steps=6, dtype=dtype)
    huge = 6e4 if dtype == "float16" else 3e38
    stream.grads["weight"][1, 1, :2] = [huge, -huge]
    stream.grads["weight"][2, 0, :3] = [np.nan, np.inf, -np.inf]
    stream.grads["weight"][3, 0, :3] = [1, -np.inf, -np.inf]
    stream.grads["bias"][4, 6] = np.inf
    return stream


def _near_ties(seed: str, rule: Rule) -> Stream:
    """Gradients within two units in the last place of cancelling what the rule remembers."""
    stream = suited(rule, random(seed))
    noise = Noise(f"{seed} nudges")
    params, state = stream.params, rule.init(stream.params)
    for step, grads, _ in stream:
        for name in grads if step % 3 == 0 else ():
            held = {slot: x[name] for slot, x in state.slots.items() if isinstance(x, dict)}
            slots = {
                slot: x.astype(np.float64)
                for slot, x in held.items()
                if x is not None and x.shape == grads[name].shape
            }
            ties = _cancelling(rule, slots) or [-stream.grads[name][step - 2]]
            chosen = np.choose(noise.integers(0, len(ties), grads[name].shape), ties)
            nudges = 1 + noise.integers(-2, 3, chosen.shape) * 2.0**-24
            grads[name][...] = stream.grads[name][step - 1] = chosen * nudges
        params, state = rule.step(params, grads, state)
    return stream


def _cancelling(rule: Rule, slots: Tensors) -> list[np.ndarray]:
    """The gradients that bring a first moment to zero, or whose square equals a second moment."""
    ties = []
    beta = float(np.float32(rule._hypers.get("beta1", 1)))
    direction = 1 if rule.maximize else -1
    if "exp_avg" in slots and beta < 1:
        ties.append(direction * slots["exp_avg"] * beta / (1 - beta))
    if "exp_avg_sq" in slots:
        ties.append(np.sqrt(np.abs(slots["exp_avg_sq"])))
    return ties
