"""Loops as machine code for a CPU. These names need llvmlite, so they load at their first use."""

from typing import TYPE_CHECKING

from ..._util.doors import doors

_HOMES = {
    "obstacle": "compiler",
    "has_int16_products": "product",
    "Rows": "rows",
    "Scalars": "scalars",
    "COPIES": "tasks",
    "TaskList": "tasks",
    "Threads": "threads",
    "PLACES": "xla",
    "frame_of": "xla",
    "handler": "xla",
    "scalar_handler": "xla",
    "swap_handler": "xla",
}

if TYPE_CHECKING:
    from .compiler import obstacle
    from .product import has_int16_products
    from .rows import Rows
    from .scalars import Scalars
    from .tasks import COPIES, TaskList
    from .threads import Threads
    from .xla import PLACES, frame_of, handler, scalar_handler, swap_handler
else:
    __getattr__, __dir__ = doors(__name__, {k: f"{__name__}.{x}" for k, x in _HOMES.items()})
