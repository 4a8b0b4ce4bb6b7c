"""Lion and LAMB in plain NumPy, written apart from lion_core, each with faults to switch on."""

import numpy as np

F32 = np.float32


def lion(params, grads, state, lr, betas, weight_decay, fault=None):
    b1, b2 = map(F32, betas[::-1] if fault == "swapped betas" else betas)
    lr, wd = F32(lr), F32(weight_decay)
    state = state or {name: np.zeros_like(p) for name, p in params.items()}
    new_params, new_state = {}, {}
    for name, p in params.items():
        m, g = state[name], grads[name]
        c = b1 * m + (1 - b1) * g
        new_state[name] = b2 * m + (1 - b2) * g
        if fault == "ignores b1":
            c = new_state[name]
        if fault == "fused multiply-add":  # A float64 holds the product of two float32 exactly.
            c = (np.float64(b1) * m.astype(np.float64) + (1 - b1) * g).astype(F32)

        direction = np.sign(c) + wd * p
        if fault == "decay inside the sign":
            direction = np.sign(c + wd * p)
        if fault == "sign of zero":
            direction = np.where(c < 0, F32(-1), F32(1)) + wd * p
        if fault == "hides NaN":
            direction = np.nan_to_num(np.sign(c)) + wd * p
        if fault == "dead zone":  # Takes for a tie what is far more than rounding.
            direction = np.where(abs(c) < 1e-9, F32(0), np.sign(c)) + wd * p

        new_params[name] = np.array(p + -lr * direction)
        if fault == "skips its tail" and p.size > 1024:
            new_params[name].reshape(-1)[1024:] = p.reshape(-1)[1024:]
    return new_params, new_state


def lamb(params, grads, state, lr, betas, eps, weight_decay, fault=None):
    b1, b2 = betas
    t, moments = state or (1, dict.fromkeys(params, (0, 0)))
    new_params, new_moments = {}, {}
    for name, p in params.items():
        g = grads[name]
        m, v = b1 * moments[name][0] + (1 - b1) * g, b2 * moments[name][1] + (1 - b2) * g * g
        d = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps) + weight_decay * p
        p_norm, d_norm = np.linalg.norm(p), np.linalg.norm(d)
        zero = [p_norm == 0, d_norm == 0]
        guarded = all(zero) if fault == "both norms" else any(zero)
        new_params[name] = np.array(p - lr * (1 if guarded else p_norm / d_norm) * d, F32)
        new_moments[name] = m, v
    return new_params, (t + 1, new_moments)
