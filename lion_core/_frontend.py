"""From a rule and a model to programs and state. It is private: users extend `lion_core.extend`.

- `resolve` gives each tensor its rule, and `program_for` turns that and a `Form` into a program.
- `spelling` and `foreign` say what each library calls a rule's settings, and the registry finds a
  rule by the name or number that a file holds.
- A `Driver` walks a functional optimizer's trees. The checks refuse state that does not fit, and
  `codes` converts 8-bit slots.

A rule's own members begin with an underscore, as a named tuple's do, since its author chooses the
other names. `_define/definition.py` lists those that are for the rest of the suite.
"""

from ._clip import kind_and_limit
from ._compile.codes import are_codes, constant_codes, conversion, conversion_schedule, converted
from ._compile.driver import Driver, Tensor, apply_no_decay, filled, shared_slots
from ._compile.locality import is_row_local
from ._compile.shared import SharedSlots
from ._compile.tracing import program_for, reads_shapes
from ._compile.variants import left_unrounded, with_scaled_gradient
from ._define import foreign, scheduled, spelling
from ._define.definition import STORAGE, Definition
from ._define.dialect import Dialect
from ._define.mismatch import check_rule_id, check_shape, check_slot_dtype, check_slot_shape
from ._define.registry import BUILT_IN, RULES, id_for, name_of_id, named
from ._define.resolve import resolve
from ._define.settings import hyperparameters, numbers_in
from ._define.slot import slot_shape
from ._define.spelling import (
    KERAS_CLIPS,
    OPTAX_SLOT_DTYPES,
    USUAL,
    argument_names,
    errors_spelled,
    factory_name,
    hyperparameter_names,
    stock_settings,
    to_arguments,
    to_settings,
)
from ._ir.shapes import Form, asked_of, output_axis_of
from ._layers import HEADS, PIXEL_CHANNELS, Weight, for_weights
from ._reference import as_reals
from ._rule import check_rule
