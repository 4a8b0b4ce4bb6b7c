"""RAdam."""

from dataclasses import KW_ONLY

from .. import extend as ex
from ..extend import Dialect, Slots, Symbol
from .libraries import OPTAX_MOMENTS, TORCH, TORCH_DECOUPLED
from .moments import Moments
from .terms import average, looking_ahead


class RAdam(Moments, name="RAdam"):
    """Adam with a warm-up of its own, with torch.optim's formula and defaults.

        rho = R - 2*t * b2**t/(1-b2**t)                         # R = 2/(1-b2) - 1
        r = sqrt((rho-4)*(rho-2)*R / ((R-4)*(R-2)*rho))
        p = p - lr * (r * adam_direction if rho > 5 else m/(1-b1**t))

    Until `rho` passes the threshold, in the first five steps, it is SGD with momentum.

    Args:
        lr: About the largest step that a weight takes, once the steps are rectified.
        betas: Adam's `b1` and `b2`.
        eps: See also `eps_in_root`, `eps_root` and `bias_correction`.
        weight_decay: Added to the gradient, unless `decay="decoupled"`.
        threshold: The `rho` above which steps are rectified. Below 4, `r` is not real.
        nesterov: Use NAdam's `n`, with a constant momentum, in place of `m/(1-b1**t)`.

    Liu et al., "On the Variance of the Adaptive Learning Rate and Beyond", arXiv:1908.03265.
    """

    _: KW_ONLY
    bias_correction = "lr"
    threshold: ex.NonNegative = 5.0
    nesterov: ex.Added[bool] = False

    def update(self, p: Symbol, g: Symbol, s: Slots) -> Symbol:
        (b1, b2), t = self.betas, s.step
        m = s.exp_avg = average(s.exp_avg, g, b1)
        v = s.exp_avg_sq = average(s.exp_avg_sq, g * g, b2)
        if self.nesterov:
            m = looking_ahead(m, g, b1, t) * (1 - b1**t)  # With m's bias, which goes below.
        limit, k2 = 2 / (1 - b2) - 1, 1 - b2**t
        rho = limit - 2 * t * (1 - k2) / k2
        # rho is below t, but for a b2 near 1 only by less than its rounding error.
        rectified = (rho > self.threshold) & (t > self.threshold)
        r_squared = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        adaptive = ex.sqrt(ex.where(rectified, r_squared, 1)) * self._direction(m, v, t)
        return -self.lr * ex.where(rectified, adaptive, m * (1 / (1 - b1**t)))

    dialects = {
        "torch": Dialect(
            TORCH,
            "torch.optim.RAdam",
            "lr betas eps weight_decay maximize",
            options=TORCH_DECOUPLED,
        ),
        "optax": Dialect(
            {"bias_correction": "moments"},
            "optax.radam",
            "lr betas eps eps_root threshold * nesterov",
            **OPTAX_MOMENTS,
        ),
    }
