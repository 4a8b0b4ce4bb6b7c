"""`keras.optimizers.Muon` as a partition: Muon for hidden matrices, and AdamW for the rest."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import lion_core
from lion_core import Part, Partition, Rule
from lion_core._util.checks import positive

from .variables import path_of

#: All of the arguments that its formula reads.
ARGUMENTS = {
    *("weight_decay", "momentum", "nesterov", "ns_steps", "muon_a", "muon_b", "muon_c", "rms_rate"),
    *("adam_beta_1", "adam_beta_2", "epsilon", "adam_weight_decay", "adam_lr_ratio"),
    *("exclude_layers", "exclude_embeddings"),
}
#: Our options, which hold for both parts.
OPTIONS = ("maximize", "schedule", "clip_eps", "no_decay", "slot_dtype", "kahan", "rounding")


def partition_of(stock: Any, shared: Mapping[str, Any], variables: Sequence[Any]) -> Rule:
    """A pattern that matches none of the variables is left out, since Keras allows it."""
    scale = {"adjust_lr_fn": "none"} if stock.rms_rate is None else {"target_rms": stock.rms_rate}
    muon = lion_core.Muon(
        1.0,
        stock.weight_decay or 0.0,
        stock.momentum,
        stock.nesterov,
        (stock.muon_a, stock.muon_b, stock.muon_c),
        ns_steps=stock.ns_steps,
        like="keras",
        **scale,
    )
    ratio = positive("adam_lr_ratio", stock.adam_lr_ratio)
    decay = (stock.adam_weight_decay or 0.0) / ratio  # Keras multiplies it by Muon's lr.
    betas = stock.adam_beta_1, stock.adam_beta_2
    adamw = lion_core.AdamW(ratio, betas, stock.epsilon, decay, like="keras")

    names = [*(["(?i)embedding"] if stock.exclude_embeddings else []), *stock.exclude_layers]
    if variables:
        matrices = [path_of(variable) for variable in variables if len(variable.shape) == 2]
        names = [name for name in names if any(re.search(name, path) for path in matrices)]
    named = [Part(adamw, names)] if names else []
    # Keras's lr is Muon's, whichever part comes first.
    return Partition(
        [*named, Part(muon, min_rank=2, max_rank=2), adamw], reference_lr=1.0, **shared
    )
