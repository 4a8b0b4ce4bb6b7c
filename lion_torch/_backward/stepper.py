"""The work of one step, a few tensors at a time."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from lion_engines.torch.checks import State, checked_program
from lion_engines.torch.counts import with_numbers
from lion_engines.torch.step import take_step

from .._optim.groups import has_shape
from .._optim.optimizer import Optimizer
from .._optim.stepper import Stepper
from .refusals import check_rules


class PartialStepper(Stepper):
    """Its cohorts split until those that step together each have a plan.

    What happens once a step, such as the count of "updates", is left to `Optimizer.step`.
    """

    def __init__(self) -> None:
        super().__init__(traced=False)
        self._forms: list[Any] = []  # Of the groups whose rules were checked.
        self._has_checked_tensors = False

    def begin(self, optimizer: Optimizer) -> None:
        """Read this step's settings."""
        self.follow(optimizer, optimizer.param_groups)
        if (forms := [x.form for x in self.settings]) != self._forms:
            check_rules(x.checked.rule for x in self.settings)
            self._forms, self._has_checked_tensors = forms, False

    def check_tensors(self, optimizer: Optimizer, params: list[Tensor]) -> None:
        """Before the first one changes, those that are yet to get their gradients too."""
        if self._has_checked_tensors:
            return
        model = self._model(optimizer, optimizer.param_groups, params)
        states = with_numbers(list(map(optimizer.state.get, params)))
        for about, param, state in zip(model.about, params, states, strict=True):
            if param.requires_grad and has_shape(param):
                checked_program(model.entry(about, param, state))
        self._has_checked_tensors = True

    def step(self, optimizer: Optimizer, due: Collection[int]) -> dict[Tensor, State]:
        """The parameters at these places in the groups. Returns the states that are new."""
        present = [False] * sum(len(group["params"]) for group in optimizer.param_groups)
        for at in due:
            present[at] = True
        works, fresh = self.prepare(optimizer, optimizer.param_groups, present)
        take_step(works)
        self.advance()
        return fresh
