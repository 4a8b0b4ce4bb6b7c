"""The optimizer of a `Partition`, in which each part has ordinary groups of its own."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch.optim.optimizer import ParamsT

from lion_core import Partition, Rule
from lion_core._util.lists import one_line
from lion_engines.torch.private import shares_of_this_rank

from . import groups as _groups
from . import migration, parts
from .base import RuleOptimizer
from .groups import PART, Group


class Partitioned(RuleOptimizer):
    """`defaults` holds the partition. A group holds a part's rule, and that part's number."""

    _kind = Partition

    def __init__(self, params: ParamsT, arguments: Mapping[str, Any]) -> None:
        self._origins: list[migration.Origin] = []
        super().__init__(params, arguments)
        if zero := self._zero():
            zero.load_state_dict = partial(self._load_into, zero)
        self._offer_momentum()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_origins": self._origins}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_origins" not in vars(self):  # A pickle of version 0.1.
            self.param_groups[:], self._origins = migration.from_pickle(self.param_groups)
            rule = migration.old_rule(self.defaults)._with_real_lr()
            self.defaults |= {"lr": rule.lr, "reference_lr": rule.reference_lr}
            self._offer_momentum()
        migration.serve_schedulers(self)

    def __repr__(self) -> str:
        """Each group's rule, and its tensors."""
        lines = []
        for at, group in enumerate(self.param_groups):
            names = group.get("param_names") or [""] * len(group["params"])
            lines.append(f"Parameter Group {at}: {self._rule_of(group)!r}")
            for name, param in zip(names, group["params"], strict=True):
                lines.append(f"    {one_line(name)} {tuple(param.shape)}")
        return "\n".join(["Partition (", *lines, ")"])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group for each part that claims some of these tensors. Its settings hold in all."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, got {type(param_group).__name__}")
        self._adopt_groups()
        first, zero = len(self.param_groups), self._zero()
        split = parts.divided(self.defaults, zero.param_groups[first] if zero else param_group)
        new = [group for group, _ in split]
        if zero:  # It gave us this rank's share of a group, and keeps its own in step with ours.
            zero.param_groups[first : first + 1] = new
            new = shares_of_this_rank(zero)[first : first + len(new)]
        elif len(new) == 1 and param_group.get("rule_id") in (None, new[0]["rule_id"]):
            param_group.clear()  # As in torch.optim, the caller's dict becomes the group.
            param_group.update(new[0])
            new = [param_group]
        try:
            for group in new:
                super().add_param_group(group)
        except Exception:
            del self.param_groups[first:]
            raise
        number = 1 + max((number for number, _ in self._origins), default=-1)
        self._origins += [(number, places) for _, places in split]

    @property
    def _rule(self) -> Rule:
        return _groups.new_rule(Partition, self.defaults)

    def _kind_of(self, group: Mapping[str, Any]) -> type[Rule]:
        return _groups.kind_of(group)

    def _defaults_for(self, group: Group) -> Group:
        return {"like": group["like"], **{key: self.defaults[key] for key in _groups.MODES}}

    def _adopt_groups(self) -> None:
        for at, group in enumerate(self.param_groups):
            if PART not in group:  # It was put straight in, and must stay one group.
                (own, _), *others = parts.divided(self.defaults, group)
                if others:
                    raise ValueError(
                        f"param_groups[{at}] has tensors of several parts: use add_param_group"
                    )
                group.clear()
                group.update(own)
        super()._adopt_groups()

    def _begin_step(self, traced: bool) -> bool:
        migration.look_again(self)
        return super()._begin_step(traced)

    def _check_patterns(self) -> None:
        groups = (self._zero() or self).param_groups
        _groups.check_patterns([self._rule, *map(self._rule_of, groups)], groups)

    def _offer_momentum(self) -> None:
        """A scheduler cycles the one of these that `defaults` has. See `groups.follow_cycle`."""
        settings = [rule._settings().keys() for rule in self._rule._parts.values()]
        if all("betas" in names for names in settings):
            self.defaults["betas"] = None
        elif any(names & {"betas", "momentum"} for names in settings):
            self.defaults["momentum"] = None

    def _import(self, saved: dict[str, Any]) -> dict[str, Any]:
        return super()._import(self._migrated(saved) if migration.is_old(saved) else saved)

    def _migrated(self, saved: dict[str, Any]) -> dict[str, Any]:
        groups, own = (self._zero() or self).param_groups, self.defaults["parts"]
        new = migration.from_state_dict(saved["param_groups"], groups, self._origins, own)
        return {**saved, "param_groups": new}

    def _load_into(self, zero: Any, saved: dict[str, Any]) -> None:
        """ZeroRedundancyOptimizer places the state itself, without our `load_state_dict`."""
        saved = migration.renumbered(self._migrated(saved)) if migration.is_old(saved) else saved
        type(zero).load_state_dict(zero, saved)
        migration.serve_schedulers(zero)
