"""`audit`, as a callback of Hugging Face's Trainer."""

from typing import Any

from transformers import TrainerCallback

from lion_core import Rule
from lion_porting.audit import Audit

from .auditing import audit


class AuditCallback(TrainerCallback):  # type: ignore[misc, unused-ignore]
    """Audits the first steps of `train()`, also of a resumed one, and prints the result once.

    Args:
        expect: As in `audit`, and so is `steps`.

    Attributes:
        audit: That of the latest `train()`.
    """

    def __init__(self, expect: Rule | None = None, steps: int = 5) -> None:
        self.audit = Audit(expect, steps)
        self._expect, self._steps, self._is_due = expect, steps, False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.audit.close()
        self.audit = audit(kwargs["optimizer"], kwargs["model"], self._expect, self._steps)
        self._is_due = state.is_world_process_zero

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.audit._closed and self._is_due:
            self._is_due = False
            print(self.audit)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.audit.close()
        self.on_step_end(args, state, control)
