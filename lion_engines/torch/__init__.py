"""Running a rule over torch's tensors. For a caller that keeps the slots and the count itself:

    stepper = Stepper()
    stepper.step(rules, weights, grads, slots, rule._hypers | {"lr": lr}, count)

`checks` and `plan` sort the tensors into batches, `step` takes each batch through its schedule, and
`runners` execute that: in plain operations, fused on a CPU, or with Triton.
"""

from .in_place import Stepper

__all__ = ["Stepper"]
