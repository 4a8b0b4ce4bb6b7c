"""From the groups, as they are at this moment, to the work of one step."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any, Protocol

from torch import Tensor

from lion_core import Rule
from lion_core._frontend import SharedSlots
from lion_engines.torch import capture
from lion_engines.torch.checks import State
from lion_engines.torch.plan import Batch
from lion_engines.torch.runners.addresses import overlap_turns, refuse_real
from lion_engines.torch.step import Work
from lion_engines.torch.unsupported import Unsupported

from . import groups as _groups
from . import shared
from .cohort import About, Cohort, Model
from .groups import Group
from .layout import StateLayout
from .settings import Settings, checked

_GRAD = attrgetter("grad")
_PATIENCE = 16  # Steps with the same gradients, after which the cohorts become one again.


class Source(Protocol):
    """The optimizer, with its dialect and its state's layout."""

    @property
    def _layout(self) -> StateLayout: ...
    @property
    def state(self) -> Mapping[Tensor, State]: ...
    @property
    def _counts_updates(self) -> bool: ...
    def _kind_of(self, group: Mapping[str, Any]) -> type[Rule]: ...
    def _keys_of(self, group: Group) -> Sequence[str]: ...
    def _checked_group(self, group: Group) -> Group: ...
    def _check_pieces(self) -> None: ...


class Stepper:
    """Follows the groups' settings, and which parameters have gradients.

    Where that changes, as in a mixture of experts, cohorts split until none needs a new plan.
    """

    def __init__(self, traced: bool) -> None:
        self._traced = traced
        self.settings: list[Settings] = []
        self.has_shared = False
        self._cohorts = [Cohort([])]
        self._due: list[Cohort] = []  # Those that have gradients.
        self._present: list[bool] | None = None  # Whether each parameter had one.
        self._steady, self._patience = 0, _PATIENCE
        self._shares_memory = False  # Then the order matters, and one cohort must have them all.

    @property
    def batches(self) -> list[Batch]:
        return [batch for cohort in self._due for batch in cohort.batches]

    def prepare(
        self, source: Source, groups: Sequence[Group], only: list[bool] | None = None
    ) -> tuple[list[Work], dict[Tensor, State]]:
        """The work, and the states that are new. All is checked, and nothing has changed yet.

        `only` says of each parameter whether it is to step. By default all with a gradient do.
        """
        self.follow(source, groups)
        params = [param for group in groups for param in group["params"]]
        grads = list(map(_GRAD, params))
        present = only or list(map(is_not, grads, repeat(None)))
        if present != self._present or len(self._due) > 1:
            self._sort(present)
        plans: list[Any] = [cohort.reuse(params, grads, source.state) for cohort in self._due]
        fresh: dict[Tensor, State] = {}
        if None in plans:
            model = self._model(source, groups, params)
            if self._present is None:  # A setting has followed the parameters' dtype.
                return self.prepare(source, groups, only)
            for at, cohort in enumerate(self._due):
                if plans[at] is None:
                    plans[at], states = cohort.plan(model)
                    fresh |= states
        if len(self._cohorts) > 1 and self._have_come_to_overlap(params):
            self._shares_memory, self._present = True, None
            return self.prepare(source, groups, only)
        works = []
        for cohort, planned in zip(self._due, plans, strict=True):
            works += cohort.works(planned, groups, self.settings, source._counts_updates)
        return works, fresh

    def advance(self) -> None:
        for cohort in self._due:
            cohort.advance()

    def follow(self, source: Source, groups: Sequence[Group]) -> None:
        """Take over the settings as they are now."""
        is_same = len(groups) == len(self.settings)
        if not (is_same and all(map(Settings.follow, self.settings, groups))):
            if any(batch.kind.by_rows for x in self._cohorts for batch in x.batches):
                self._present = None  # The numbers decide that too.
            self.read(source, groups)

    def read(self, source: Source, groups: Sequence[Group]) -> list[Group]:
        """Check the settings, and return the groups in our own spelling."""
        ours, new = list(map(source._checked_group, groups)), list[Settings]()
        dtypes = cache(partial(shared.dtypes_in, groups))
        for at, (group, own) in enumerate(zip(groups, ours, strict=True)):
            known = [x.checked for x in (*self.settings[at : at + 1], *new[-4:])]
            found = checked(source._kind_of(group), own, known)
            new.append(Settings(group, source._keys_of(group), found))
            if found.rule._shared:
                shared.start(group, found.rule, groups)
                new[-1].shared = SharedSlots(found.rule, dtypes())
        if [x.form for x in new] != [x.form for x in self.settings]:
            self._present = None
        self.settings, self.has_shared = new, any(x.shared for x in new)
        return ours

    def _sort(self, present: list[bool]) -> None:
        """Make each cohort one whose members all have a gradient, or all have none."""
        self._steady = self._steady + 1 if present == self._present else 0
        is_settled = self._steady >= self._patience and not capture.is_capturing()
        if self._steady and not is_settled:
            return
        self._patience *= 1 + is_settled  # Or a slow cycle would be planned again and again.
        cohorts, is_new, self._present = self._cohorts, self._present is None, None
        if is_new or is_settled or self._shares_memory:
            cohorts = cohorts[:1]
            cohorts[0].members, cohorts[0].holds = range(len(present)), False
        for cohort in cohorts[:]:
            moving = [at for at in cohort.members if present[at]]
            if 0 < len(moving) < len(cohort.members):
                cohorts.append(Cohort([at for at in cohort.members if not present[at]]))
                cohort.members, cohort.holds = moving, False
        self._due = [x for x in cohorts if x.members and present[x.members[0]]]
        self._cohorts, self._present = cohorts, present

    def _have_come_to_overlap(self, params: list[Tensor]) -> bool:
        """Whether planned cohorts may share memory. It looks only if a tensor has moved."""
        if self._shares_memory or not any(batch.written.has_moved for batch in self.batches):
            return False
        planned = [x.members for x in self._cohorts if x.holds]
        return len(planned) > 1 and any(overlap_turns([params[at] for x in planned for at in x]))

    def _model(self, source: Source, groups: Sequence[Group], params: list[Tensor]) -> Model:
        if self._traced:
            refuse_real(list(compress(params, self._present or ())))
        capture.refuse_capture("after an ordinary step with the same tensors")
        source._check_pieces()
        layout, about = source._layout, []
        for number, group in enumerate(self.read(source, groups)):
            rule = self.settings[number].checked.rule
            if self._traced and rule._shared:
                raise Unsupported(f"a traced step would not advance the shared {rule._shared[0]!r}")
            pairs = zip(
                _groups.paths_of(group, number), _groups.tensor_rules(rule, group), strict=True
            )
            keeps_count = layout.keeps_count(group, rule)
            about += [About(path, own, number, keeps_count) for path, own in pairs]
        seen = set()
        for (path, *_), param in compress(zip(about, params, strict=True), self._present or ()):
            if id(param) in seen:
                raise Unsupported(f"parameter {path!r} appears twice in the groups")
            seen.add(id(param))
        indexed = source._counts_updates
        return Model(
            groups, self.settings, params, about, source.state, layout, indexed, self._traced
        )
