"""Running programs. It is private: users extend `lion_core.extend`.

- Before a step, each `Round` measures totals over the model, which `Program.scalars` then reads.
- Over whole arrays: subclass `Ops`, and `run` a `Job` for each tensor.
- In kernels: `Program.schedule` gives `Loop`s, `Call`s and `Exchange`s, and a `Layout` places their
  arrays. `_backends.cpu` and `_backends.triton` turn the loops into code.
- A `Function` is straight-line code of the primitives, and `Value`s build one.
"""

from ._backends.numpy_ops import NUMPY
from ._backends.xla_gpu import wide_quotient, wide_root
from ._compile.dense import Job, Terms, measure, model_totals, run, step_numbers, step_scalars
from ._compile.kernel import SCALAR, Call, Exchange, KernelSchedule, Loop
from ._compile.layout import EXTENTS, SCALARS, SUMS, WORKSPACE, Layout, Shard, chunks, owners, waves
from ._compile.program import Program, Target
from ._compile.totals import GRAD_NORM, VAST, Round, joined, kind_of, round_numbers
from ._ir.graph import REDUCTIONS, Function, Instruction, Level, call_on_scalars, ordered, sized
from ._ir.int8 import HEADER_BITS
from ._ir.ops import BLOCK, COUNT_BITS, Ops
from ._ir.products import Formats
from ._ir.storage import add_update, load, stochastic, store
from ._ir.value import Value, symbol, where
