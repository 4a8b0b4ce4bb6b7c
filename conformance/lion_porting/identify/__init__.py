"""Finding the rule that a black box follows.

1. The clip. Beyond a limit, a gradient's size has no effect. Rescaling huge gradients by step, by
   tensor and by element gives the kind of clip, and a bisection gives its rough limit.
2. Four probes of 10 steps, in float64 if the target runs in it: usual values; tiny ones, where eps
   and an accumulator's start show; large weights and a tensor of zeros, for decay and trust ratios;
   and gradients that jump across the clip's limit. Three of them change the lr, if it can be set.
3. The fit runs each built-in rule's own program from the observed weights, simplest first, from the
   dialect or option that is nearest. It changes one option at a time, finds the hyperparameters by
   least squares within their ranges, and then shortens them. A sign hides Lion's betas, so Lion
   gets more probes, whose gradients nearly cancel the momentum.
4. The confirmation uses fresh streams. In float32, one of them 50 steps long, the target must be
   close to the rule. New draws of the four probes must fit to 2e-4 of each step. In optax and
   Keras, the count of updates is also set to 64, 256 and so on up to 4^15, and the next step must
   fit to 1e-3.

A setting that has no effect, such as `decay` without a weight decay, takes the dialect's value and
is not listed as undetermined. Of the dialects that fit, one of the target's own framework comes
first, and then the one whose defaults fit best.
"""

from .identification import Identification, examine, identify

__all__ = ["Identification", "examine", "identify"]
