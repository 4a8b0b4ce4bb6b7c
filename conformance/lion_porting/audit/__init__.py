"""Whether one run's optimizer does what it declares. Each library's `auditing` feeds this."""

from .arrays import ArrayAudit, Update, can_thin, thinned
from .report import Audit, Finding
from .verdict import Verdict
from .watching import (
    MASTERED,
    UNGROUPED,
    Source,
    Step,
    Watched,
    is_elementwise,
    sums_over_model,
    with_totals,
)

__all__ = [
    "MASTERED",
    "UNGROUPED",
    "ArrayAudit",
    "Audit",
    "Finding",
    "Source",
    "Step",
    "Update",
    "Verdict",
    "Watched",
    "can_thin",
    "is_elementwise",
    "sums_over_model",
    "thinned",
    "with_totals",
]
