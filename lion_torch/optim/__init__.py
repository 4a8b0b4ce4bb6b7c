"""`torch.optim`, in which each optimizer that has a rule takes that rule's step.

Those are subclasses of torch's, with its arguments, defaults and state, so a `state_dict` or a
distributed checkpoint passes both ways. `foreach` and `fused` are ignored. The settings of
`lion_core.Rule` follow as keywords, and a group may override those that the optimizer was given.
Every other name is torch's own object.

16-bit weights and slots are rounded stochastically. For that, SGD and Muon keep a `step`, and
Adafactor's factors and float16's second moments are float32. `rounding="nearest"` gives torch's
rounding and state.

torch's own code takes a step that no rule covers, after one warning. Such a step has
`differentiable=True`, a setting outside the rule's range, a parameter that appears twice or is
sparse or nested, a subclass's own `_init_group`, or a trace by `make_fx`. If that would drop one of
our settings, it is an error. `warnings.filterwarnings("error", "torch.optim")` always makes it one.

`ZeroRedundancyOptimizer(overlap_with_ddp=True)` knows an optimizer by its exact class. Call
`register_functional_optim(optim.AdamW, functional_optim_map[torch.optim.AdamW])`, from
`torch.distributed.optim.utils`. torch's functional AdamW then takes the steps.
"""

from .._drop_in.namespace import mirror as _mirror

_mirror(globals())
