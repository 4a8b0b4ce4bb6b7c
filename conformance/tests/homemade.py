"""Optimizers in plain NumPy, written without lion_core, for `identify` to work out."""

import numpy as np


def _each(update, params, grads, state):
    """`update(p, g, slots, t)` returns the new weight, and keeps what it likes in `slots`."""
    count, slots = state or (0, {name: {} for name in params})
    new = {name: update(params[name], grads[name], slots[name], count + 1) for name in params}
    return new, (count + 1, slots)


def adam(params, grads, state, lr=0.0137, l2=0.0, decoupled=0.0, limit=None, sign=1, power=0.5):
    """With eps inside the root, and a clip by the global norm."""
    norm = np.sqrt(sum(np.sum(np.square(g, dtype=np.float64)) for g in grads.values()))
    scale = sign * (1 if limit is None or norm <= limit else limit / norm)

    def update(p, g, slots, t):
        g = scale * g + l2 * p
        m = slots["m"] = 0.83 * slots.get("m", 0) + (1 - 0.83) * g
        v = slots["v"] = 0.9713 * slots.get("v", 0) + (1 - 0.9713) * g**2
        direction = m / (1 - 0.83**t) / (v / (1 - 0.9713**t) + 3.3e-5) ** power
        return p * (1 - lr * decoupled) - lr * direction

    return _each(update, params, grads, state)


def lion(params, grads, state, lr=0.0137, inside=0.0, limit=np.inf):
    """`inside` is a weight decay that was put into the sign by mistake."""

    def update(p, g, slots, t):
        g, m = np.clip(g, -limit, limit), slots.get("m", 0)
        slots["m"] = 0.9713 * m + (1 - 0.9713) * g
        direction = np.sign(0.83 * m + (1 - 0.83) * g + inside * p)
        return p - lr * direction - (0 if inside else lr * 0.27 * p)

    return _each(update, params, grads, state)


def sgd(params, grads, state, lr=0.0137, factor=lambda t: 1, decays=lambda p: False):
    def update(p, g, slots, t):
        slots["b"] = 0.83 * slots.get("b", 0) + g + (0.0021 * p if decays(p) else 0)
        return p - lr * factor(t) * slots["b"]

    return _each(update, params, grads, state)


def chatty(params, grads, state, lr=0.25):
    print("a step")
    return {name: params[name] - lr * grads[name] for name in params}, state
