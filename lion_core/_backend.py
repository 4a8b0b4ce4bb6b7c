"""All of the core that an adapter may import. It is private: users extend `lion_core.extend`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import _rules as rules
from ._backends.numpy_ops import NUMPY
from ._backends.triton import (
    CHUNK,
    TILES,
    Source,
    kernel_source,
    launch_options,
    scalar_source,
    tables,
    upload_source,
)
from ._backends.xla_gpu import wide_quotient, wide_root
from ._clip import Clip
from ._compile.codes import are_codes, constant_codes, conversion, conversion_schedule, converted
from ._compile.dense import Job, run, shared_inputs
from ._compile.driver import Driver, Tensor, apply_no_decay, filled
from ._compile.global_norm import Gradient, global_norm, join_precisions, norm_in
from ._compile.kernel import SCALAR, Call, Exchange, KernelSchedule, Loop
from ._compile.layout import EXTENTS, SCALARS, SUMS, WORKSPACE, Layout, Shard, chunks, owners, waves
from ._compile.locality import is_row_local
from ._compile.program import Program, Target, norm_schedule
from ._compile.tracing import program_for, reads_shapes, with_scaled_gradient
from ._define import foreign, spelling
from ._define.definition import STORAGE
from ._define.dialect import Dialect
from ._define.mismatch import (
    check_rule_id,
    check_shape,
    check_slot_dtype,
    check_slot_names,
    check_slot_shape,
)
from ._define.registry import BUILT_IN, id_for, name_of_id, named
from ._define.resolve import resolve
from ._define.settings import hyperparameters
from ._define.slot import slot_shape
from ._define.spelling import (
    KERAS_CLIPS,
    OPTAX_SLOT_DTYPES,
    USUAL,
    argument_names,
    errors_spelled,
    hyperparameter_names,
    stock_settings,
    to_settings,
)
from ._ir.dtypes import (
    COMPLEX,
    FORMATS,
    HALF,
    SUPPORTED,
    cast,
    check_gradient,
    check_parameter,
    name_of,
    real,
    to_numpy,
    working,
)
from ._ir.graph import (
    REDUCTIONS,
    Function,
    Instruction,
    Level,
    Node,
    call_on_scalars,
    ordered,
    sized,
)
from ._ir.int8 import HEADER_BITS
from ._ir.ops import BLOCK, COUNT_BITS, Ops
from ._ir.products import Formats
from ._ir.shapes import Form
from ._ir.storage import add_update, load, stochastic, store
from ._ir.value import Value, symbol, where
from ._layers import HEADS, PIXEL_CHANNELS, Weight, for_weights
from ._no_decay import NoDecay, exclusions, is_excluded
from ._partition import Part, Partition
from ._rule import Rule, check_rule
from ._rules import SGD, Adafactor, Adam, AdamW, Lamb, Lion, Muon
from ._schedule import Schedule
from ._util.checks import (
    DEFAULT,
    MAX_COUNT,
    Optional,
    Several,
    finite,
    flag,
    fraction,
    live,
    non_negative,
    positive,
    refuse_unknown,
    regular_expression,
    slot_dtypes,
    whole_number,
)
from ._util.doors import adopt, doors
from ._util.extras import require
from ._util.lists import listed, one_line
from ._util.nest import Keys, Leaves
from ._util.progress import progress

if TYPE_CHECKING:
    from ._backends.cpu.compiler import obstacle
    from ._backends.cpu.product import has_int16_products
    from ._backends.cpu.rows import Rows
    from ._backends.cpu.scalars import Scalars
    from ._backends.cpu.tasks import COPIES, TaskList
    from ._backends.cpu.threads import Threads
    from ._backends.cpu.xla import frame_of, handler, scalar_handler

#: Only these need llvmlite, so their modules load when an adapter first asks for them.
_COMPILED = {
    "obstacle": "compiler",
    **dict.fromkeys(("COPIES", "TaskList"), "tasks"),
    "has_int16_products": "product",
    "Rows": "rows",
    "Scalars": "scalars",
    "Threads": "threads",
    **dict.fromkeys(("frame_of", "handler", "scalar_handler"), "xla"),
}


def __getattr__(name: str) -> Any:
    if name not in _COMPILED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"._backends.cpu.{_COMPILED[name]}", __package__), name)
