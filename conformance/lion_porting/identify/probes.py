"""The runs that a rule is fitted to. Each brings out some settings and silences others."""

import numpy as np

from lion_conformance._harness.vectors.streams import Noise, Stream
from lion_core import Clip, Lion
from lion_core._frontend import kind_and_limit
from lion_core._no_decay import is_excluded

from ..fit import Run
from .probed import Probed

_STEPS = 10


def general_runs(probed: Probed, clip: Clip | None, seed: str) -> list[Run]:
    """The first run has the target's own lr. The others change the lr, where that can be done."""
    usual = probed.stream(f"{seed} usual", steps=_STEPS)
    for grads in usual.grads.values():
        grads[6:8, ::2] = 0  # The slots decay, and amsgrad's does not.

    # Here eps and an accumulator's start rule, and the weights are too small for L2 to hide them.
    tiny = probed.stream(
        f"{seed} tiny", steps=_STEPS, param_exponents=(-56, -40), grad_exponents=(-50, -8)
    )
    tiny.params["weight"][:3] = 0  # No step is lost in the rounding of these.

    # Weight decay outweighs the gradients, and trust ratios exceed 1 or meet a norm of 0.
    heavy = probed.stream(f"{seed} heavy", steps=_STEPS, param_exponents=(0, 10))
    heavy.params["bias"][...] = 0

    # The gradients' size jumps from step to step, across a clip's limit.
    jumpy = probed.stream(f"{seed} jumpy", steps=_STEPS, grad_exponents=(-3, 0))
    _scale_steps(jumpy, _limit(clip) * np.exp2([5, -1, 2, -4, 7, 0, -2, 3, -3, 1]))

    streams = [usual, probed.with_changing_lr(tiny, 2.0**-50)]
    streams += [probed.with_changing_lr(heavy, 2.0**-5), probed.with_changing_lr(jumpy, 2.0**-7)]
    return [probed.run(stream) for stream in streams]


def near_tie_run(probed: Probed, guess: Lion, seed: str) -> Run:
    """Gradients that nearly cancel the momentum of the guess, by margins from 1e-7 to 1/2.

    A sign shows nothing of the betas behind it, except at the gradient where it turns.
    """
    stream = probed.stream(seed, steps=_STEPS, param_exponents=(-6, -2), grad_exponents=(-3, 0))
    _scale_steps(stream, _limit(guess.clip) * np.resize(np.exp2([3, 0, -3, 0, -1, 0]), _STEPS))
    for grads_by_step in stream.grads.values():
        grads_by_step[[2, 6]] = 0  # The next tie shows by how much the momentum has decayed.
    noise, driver = Noise(f"{seed} margins"), probed.start(stream.params)
    params, state, steps = stream.params, guess.init(stream.params), []
    for step, grads, _ in stream:
        for name, grad in grads.items() if step % 2 == 0 else ():
            margins = np.sign(noise.uniform(grad.shape)) * noise.scales((-23, -1), grad.shape)
            tie = _tie(guess, name, params[name], state.slots["exp_avg"][name], margins)
            grad[...] = np.where(np.isfinite(tie), tie, grad)
        steps.append(driver.observe(grads, None))
        state = guess.step(params, grads, state)[1]
        params = {name: np.asarray(x, probed.dtype) for name, x in steps[-1].weights.items()}
    return Run(stream.params, steps)


def _tie(guess: Lion, name: str, p: np.ndarray, m: np.ndarray, margins: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        seen = -(1 + margins) * m * guess.betas[0] / (1 - guess.betas[0])
    if guess.decay == "l2" and not is_excluded(guess.no_decay, name, p.ndim):
        seen = seen - guess.weight_decay * p
    return -seen if guess.maximize else seen


def _limit(clip: Clip | None) -> float:
    return kind_and_limit(clip)[1] if clip else 1.0


def _scale_steps(stream: Stream, scales: np.ndarray) -> None:
    for grads in stream.grads.values():
        grads.T[...] *= scales
