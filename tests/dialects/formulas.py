"""The optimizers of TensorFlow Federated and the old `flax.optim`, as formulas with their defaults.

Neither library installs beside the others, so these dialects are not run against them. A formula
takes a tensor, its gradient, a dict for its state, the lr and the step number.
"""

import numpy as np

from .stream import GRADS, LR_FACTORS, START


def run_formula(formula, lr, **arguments):
    params, states, path = START, {name: {} for name in START}, []
    for t, (grads, factor) in enumerate(zip(GRADS, LR_FACTORS, strict=True), start=1):
        params = {
            name: formula(p, grads[name], states[name], lr * factor, t, **arguments)
            for name, p in params.items()
        }
        path.append(params)
    return path


def tff_sgd(p, g, state, lr, t, momentum=0.0):
    state["b"] = momentum * state.get("b", 0) + g
    return p - lr * state["b"]


def tff_adagrad(p, g, state, lr, t):
    state["v"] = state.get("v", 0.1) + g**2
    return p - lr * g / np.sqrt(state["v"] + 1e-7)


def tff_rmsprop(p, g, state, lr, t):
    state["v"] = 0.9 * state.get("v", 0) + 0.1 * g**2
    return p - lr * g / (np.sqrt(state["v"]) + 1e-7)


def tff_yogi(p, g, state, lr, t):
    v = state.get("v", 1e-6)
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    state["v"] = v + 0.001 * np.sign(g**2 - v) * g**2
    corrected_lr = lr * np.sqrt(1 - 0.999**t) / (1 - 0.9**t)
    return p - corrected_lr * state["m"] / (np.sqrt(state["v"]) + 1e-3)


def tff_adam(p, g, state, lr, t):
    m, v = _moments(g, state)
    return p - lr * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-7)


def tff_adamw(p, g, state, lr, t):
    return tff_adam(p, g, state, lr, t) - lr * 0.004 * p


def flax_lamb(p, g, state, lr, t, weight_decay=0.0):
    m, v = _moments(g, state)
    d = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6) + weight_decay * p
    if not d.any():  # Here flax gives NaN, unless p is zero too. The dialect leaves p alone.
        return p
    return p - lr * np.linalg.norm(p) / np.linalg.norm(d) * d


def _moments(g, state):
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * g**2
    return state["m"], state["v"]
