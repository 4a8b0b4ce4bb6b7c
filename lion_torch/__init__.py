"""lion-suite's optimizers for PyTorch.

Each rule is a `torch.optim.Optimizer` here, with the rule's own defaults. Name patterns need
`named_parameters()`. A group may override any setting but `like`. Groups are read at every step, so
torch's schedulers work, and our `schedule` multiplies their lr. `Lion` also takes the arguments of
timm and lion-pytorch. A step checks every tensor before it changes one.

**Saved state** holds only tensors and plain values, so it opens with `weights_only=True`, and a
resumed run is exact. As in torch, `load_state_dict` takes the saved settings, and takes over the
saved tensors. It refuses the state of another rule, shape or parameter order.

- State passes both ways between our class, the drop-in and torch's class, also through
  `torch.distributed.checkpoint`. For that, torch's `DefaultLoadPlanner` reads our groups and slots
  with the keys and dtypes that the file has. torch's `Adafactor` cannot load that of our own class.
- Our classes also load the state of timm's `Lion`, `Lamb` and `RMSpropTF`, and go on with that
  formula. torch 2.6 does not record that AdamW's decay is decoupled, so load its state into an
  `AdamW`.
- An int8 slot acts as a float32 tensor, which a script may read, mask or scale, and slice unless it
  is sharded. `state_dict()` holds its exact values in bfloat16.

**Scripts and wrappers** may edit the state, groups and weights as with torch.optim, and the next
step reads them.

- Keys that a wrapper adds are kept and saved. `True` or `False` under a group's `no_decay`,
  `decay`, `schedule` or `clip` is the script's own label, unless the optimizer sets that key.
- A group's `updates` index its `schedule`, and go on when the state is cleared.
- Frozen integer and float8 parameters are left alone. Parameters that share memory are updated in
  their order, and refused if they are sharded.
- A tensor subclass that wraps its data, as in torchao, takes plain operations if a trial shows that
  they work on it. So do fake tensors under `FakeTensorMode`.
- A sparse gradient is made dense, except in Adagrad and in SGD without momentum. Those touch only
  its rows, unless there is weight decay or clipping by a norm.

**Several devices** give the values of one process, under `DistributedDataParallel`, `fully_shard`,
tensor parallelism and `ZeroRedundancyOptimizer`. The last takes our class as `optimizer_class` and
passes no names, so use groups or `NoDecay(max_rank=1)` there. Shards may be uneven or empty, and a
distributed checkpoint resumes on any number of ranks. A norm takes two all-reduces of a few
integers. A tensor is gathered only where shards split a block of an int8 slot.

**CUDA graphs** need `capturable=True`, except with the drop-in SGD and Muon, and one ordinary step
before the capture. Replays advance the counts, and follow `schedule` and an lr that is a CUDA
tensor, which is not validated. Other numbers stay as they were captured.
"""

import typing as _typing

from lion_core._util.doors import adopt as _adopt
from lion_core._util.doors import doors as _doors
from lion_core._util.extras import require as _require

_require("lion_torch", "torch", "torch")

from lion_engines.torch.int8_slot import Int8Slot as _Int8Slot

from . import _optimizers
from . import optim as optim  # Not in `__all__`, where it would hide a script's `torch.optim`.
from ._backward.hooks import step_in_backward
from ._from_rule import _blank, from_rule
from ._optim.functional import lion
from ._optimizers import *

if _typing.TYPE_CHECKING:
    from lion_porting.libraries.torch.live import audit, record, restore, snapshot
    from lion_porting.libraries.torch.live.trainer import AuditCallback as AuditCallback
else:
    __getattr__, __dir__ = _doors(
        __name__,
        dict.fromkeys(
            ["audit", "record", "restore", "snapshot"], "lion_porting.libraries.torch.live"
        )
        # Not in `__all__`, since it needs transformers.
        | {"AuditCallback": "lion_porting.libraries.torch.live.trainer"},
    )

__all__ = ["audit", "from_rule", "lion", "record", "restore", "snapshot", "step_in_backward"]
__all__ += _optimizers.__all__

# Pickles name this package, so that its modules may move.
_adopt(globals())
from_rule.__module__ = _blank.__module__ = _Int8Slot.__module__ = __name__
_Int8Slot.__qualname__ = "_Int8Slot"
