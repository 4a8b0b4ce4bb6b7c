"""The float64 problem that every library is given, and how far two runs diverge."""

from dataclasses import dataclass
from functools import cache

import numpy as np

#: What the lr is multiplied by at each step.
LR_FACTORS = (1.0, 0.5, 2.0, 1.25, 0.25, 1.5, 0.75, 0.125, 1.0, 0.5)


@dataclass(eq=False)
class Problem:
    start: dict
    grads: list
    lr_factors: tuple = LR_FACTORS


def _problem():
    rng = np.random.default_rng(0)
    steps = len(LR_FACTORS)

    def tensor(size, gradient_size):
        return size * rng.normal(size=8), gradient_size * rng.normal(size=(steps, 8))

    # After the first step, all gradients but one oppose the momentum: a cautious update keeps
    # less than a thousandth of them.
    turning = np.full((steps, 1200), -1e-3)
    turning[0], turning[:, 0] = 0.5, 0.25
    tensors = {
        "plain": tensor(1, 1),
        "bias": tensor(0, 1),
        "large": tensor(1e3, 1e2),
        "tiny": tensor(1e-2, np.logspace(-11, -3, 8)),
        "still": tensor(1, 0),
        "dead": tensor(0, 0),
        "turning": (rng.normal(size=1200), turning),
    }
    # Some steps are too small to be clipped, and let the second moments fall.
    sizes = np.array([1, 1, 1e-4, 1, 1e-4, 1e-4, 3, 1, 1e-9, 1])
    grads = [{k: sizes[t] * g[t] for k, (_, g) in tensors.items()} for t in range(steps)]
    return {name: start for name, (start, _) in tensors.items()}, grads


START, GRADS = _problem()
VECTORS = Problem(START, GRADS)


@cache
def reference(rule, problem=VECTORS):
    """The parameters after each step of one of our rules."""
    params, state, path = problem.start, rule.init(problem.start), []
    for grads, factor in zip(problem.grads, problem.lr_factors, strict=True):
        params, state = rule.step(params, grads, state, lr=rule.lr * factor)
        path.append(params)
    return path


def gaps(path, other, problem=VECTORS):
    """For each tensor, the largest difference at any step, relative to the distance travelled.

    A difference of two ulps of the parameter for each step is rounding, and is not counted.
    """
    result = {}
    for name, start in problem.start.items():
        a, b = (np.stack([start, *(step[name] for step in run)]) for run in (path, other))
        rounding = 2 * len(path) * np.spacing(abs(a).max(axis=0))
        apart = np.maximum(abs(a - b).max(axis=0) - rounding, 0)
        travelled = abs(np.diff(a, axis=0)).sum(axis=0)
        worst = np.max(apart / np.maximum(travelled, 1e-100))
        result[name] = float(np.inf if np.isnan(worst) else worst)
    return result
