"""A step of tensors whose slots and count the caller keeps."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lion_core import Rule
from lion_core._frontend import SharedSlots

from .checks import Entry
from .modes import Choice
from .plan import Batch, plan, replanned
from .step import Work, evaluate, take_step


class Stepper:
    """Keeps its plan for as long as the rules and the tensors stay alike, and holds no tensor.

    Args:
        output_axis: The axis of a weight along which its outputs lie: 0 in torch, -1 in Keras.
    """

    def __init__(self, output_axis: int = 0) -> None:
        self._output_axis = output_axis
        self._rules: list[Rule] = []
        self._batches: list[Batch] = []

    @torch.compiler.disable
    def step(
        self,
        rules: Sequence[Rule],
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        slots: Sequence[Mapping[str, Tensor]],
        hypers: Mapping[str, Any],
        count: int | Tensor,
        paths: Sequence[str] | None = None,
        shared: SharedSlots | None = None,
    ) -> dict[str, Tensor]:
        """Update the weights and slots in place. If anything is wrong, nothing changes.

        Args:
            rules: Each tensor's own, as `resolve` gives them.
            slots: For each tensor, those of its program by name. An 8-bit one is its int8 codes.
            hypers: The whole rule's `_hypers`, as they are now: numbers or 0-d tensors.
            count: The number of earlier steps. The caller advances it.
            paths: What errors call the tensors.
            shared: The whole rule's, whose values are among the `hypers`.

        Returns:
            The shared slots that have changed.
        """
        rules, weights, grads = list(rules), list(weights), list(grads)
        planned = None
        if rules == self._rules:
            planned = replanned(self._batches, weights, grads, list(slots), wrapped=False)
        if planned is None:
            paths = paths or [f"weights[{at}]" for at in range(len(weights))]
            entries = [
                Entry(path, rule, weight, grad, {**own, "step": 0}, self._output_axis)
                for path, rule, weight, grad, own in zip(
                    paths, rules, weights, grads, slots, strict=True
                )
            ]
            planned = plan(entries, Choice().mode, self._batches)
            self._rules, self._batches = rules, [batch for batch, _ in planned]
        inputs = [{**hypers, "count": count, "index": count}]
        totals = take_step(works := [Work(batch, selected, inputs) for batch, selected in planned])
        if not (shared and shared.names):
            return {}
        advance = shared.advance(work.kind.program for work in works)
        new = evaluate(advance, [inputs[0] | totals], works)[0] if advance.code else {}
        return {k: torch.as_tensor(x, dtype=getattr(torch, shared.work)) for k, x in new.items()}
