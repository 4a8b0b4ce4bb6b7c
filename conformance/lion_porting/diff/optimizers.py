"""Whether two runs have the same optimizer: they do while one rule explains the steps of both.

Each run is replayed with its own rule and, where that differs, with the other's. A replay reads
only that run's own weights and gradients, so drift between the runs does not blur it.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from lion_conformance._common.rounding import Bounded
from lion_core import Clip, Rule
from lion_core._frontend import STORAGE

from ..differences import Difference, differences
from ..snapshot.comparing import buffer_scale
from ..trace import Entry, Loaded
from .clipping import same_clip
from .pairing import Pairing
from .replay import Miss, RunReplay

Pair = tuple[Loaded, Loaded]

#: Two schedulers may differ by this share of the lr, and by this share of its peak.
_LR_ROUNDING, _PEAK_ROUNDING = 1e-4, 1e-6
#: The settings whose work a loop may do to the gradients instead.
_PREPARING = "clip", "clip_eps", "maximize"


class Optimizers:
    """A side is 0 for A and 1 for B.

    Attributes:
        own: Each side's replay with its own rule.
        borrowed: Each side's replay with the other's rule, from when the two first differ.
        stated: Whether the side has a rule.
        lent: What `borrowed` was given at the latest step, by the side's own names.
        owed: By side, the clip that the other's loop applies, and so its optimizer must.
        unclipped: By side, a replay like `borrowed` that goes on without that clip.
    """

    def __init__(self, pairing: Pairing) -> None:
        self._partners = [pairing.partners(side) for side in (0, 1)]
        self.own = [RunReplay(), RunReplay()]
        self.borrowed: list[RunReplay | None] = [None, None]
        self.stated = [False, False]
        self.lent: list[dict[str, Entry]] = [{}, {}]
        self.owed: Sequence[Clip | None] = [None, None]
        self.unclipped: list[RunReplay | None] = [None, None]
        self._prepared = False
        self._made_up = False  # Whether a loop was seen to do what the other's rule does.
        self._lacks_clip = [False, False]  # Whether its own rule lacks the clip that it owes.
        self._usable = [True, True]  # Whether the other's rule has a state to start from.
        self._peak = 0.0

    def catch_up(self, side: int, loaded: Loaded) -> None:
        """A step that only this side's trace holds."""
        self.own[side].load(loaded)
        self.own[side].follow(loaded, loaded.step.entries)

    def follow(self, pair: Pair, prepared: bool, clips: Sequence[Clip | None]) -> None:
        """`prepared` and `clips` say how the gradients came to agree, as in `Gradients`."""
        entries = [loaded.step.entries for loaded in pair]
        self.stated = [any(entry.rule for entry in each.values()) for each in entries]
        self.owed, self._prepared = clips[::-1], prepared
        self._made_up |= prepared
        lrs = (abs(entry.lr or 0) for each in entries for entry in each.values())
        self._peak = max(self._peak, *lrs)
        for side, loaded in enumerate(pair):
            self.own[side].load(loaded)
            lent = self.lent[side] = self.lend(side, entries[side], entries[1 - side])
            if self.borrowed[side] is None and lent != entries[side]:
                self.borrowed[side] = self._fork(side, loaded)
            if clip := self.owed[side]:
                rules = {entry.rule for entry in entries[side].values() if entry.rule}
                self._lacks_clip[side] = any(not same_clip(rule.clip, clip) for rule in rules)
            if (replay := self.borrowed[side]) and self._usable[side]:
                if clip:
                    without = self.unclipped[side] = self.unclipped[side] or RunReplay(replay)
                    without.follow(loaded, {n: _unclipped(entry) for n, entry in lent.items()})
                replay.follow(loaded, lent)
            self.own[side].follow(loaded, entries[side])

    def explains(self, rule_of: int, side: int) -> bool:
        """Whether one side's rule explains every step so far of a side."""
        if not self.stated[rule_of]:
            return False
        return self.miss(rule_of, side) is None and (rule_of == side or self._usable[side])

    def miss(self, rule_of: int, side: int) -> Miss | None:
        borrowed = None if rule_of == side else self.borrowed[side]
        return (borrowed or self.own[side]).miss

    @property
    def agree(self) -> bool:
        whole = (rule_of for rule_of in (0, 1) if not self._lacks_clip[rule_of])
        return any(self.explains(rule_of, 0) and self.explains(rule_of, 1) for rule_of in whole)

    @property
    def left_out(self) -> list[set[str]]:
        """By side, the tensors that a replay had no room for."""
        sides = zip(self.own, self.borrowed, strict=True)
        return [own.left_out | (borrowed or own).left_out for own, borrowed in sides]

    def same_lr(self, a: float, b: float) -> bool:
        return math.isclose(a, b, rel_tol=_LR_ROUNDING, abs_tol=_PEAK_ROUNDING * self._peak)

    def settings(self, pair: Pair, name: str) -> tuple[Difference, ...]:
        """What the traces say is different about one of A's tensors at this step."""
        ours = pair[0].step.entries.get(name)
        theirs = pair[1].step.entries.get(self._partners[0].get(name, ""))
        if ours is None or theirs is None:
            return ()
        found = []
        if ours.lr is not None and theirs.lr is not None and not self.same_lr(ours.lr, theirs.lr):
            found.append(Difference("lr", ours.lr, theirs.lr, False))
        if ours.rule and theirs.rule:
            found += formula_differences(ours.rule, theirs.rule, pair[0].after[name].dtype.name)
        rules = zip(self.owed, (ours.rule, theirs.rule), strict=True)
        if self._made_up or any(clip and x and same_clip(x.clip, clip) for clip, x in rules):
            found = [each for each in found if each.setting not in _PREPARING] or found
        return tuple(found)

    def lend(
        self, side: int, entries: Mapping[str, Entry], others: Mapping[str, Entry]
    ) -> dict[str, Entry]:
        """The other's rule and lr, but a side's own wherever the two are as good as equal."""
        lent = dict(entries)
        for name, own in entries.items():
            other = others.get(self._partners[side].get(name, ""))
            if other and other.rule and other.lr is not None:
                lr = own.lr if own.lr is not None and self.same_lr(own.lr, other.lr) else other.lr
                rule = _lent_rule(own.rule, other.rule, self._prepared, self.owed[side])
                lent[name] = Entry(rule, lr, own.updates if own.rule else other.updates)
        return lent

    def _fork(self, side: int, loaded: Loaded) -> RunReplay:
        """The other's rule takes over this side's state."""
        forked = RunReplay(self.own[side])
        for name, lent in self.lent[side].items():
            own, replay = loaded.step.entries[name], forked.tensors.get(name)
            if lent.rule is None or own.updates == 0:
                forked.tensors.pop(name, None)
                forked.model.restart(name)
            elif own.rule is None or self.own[side].miss:
                self._usable[side] &= not lent.rule.slots
            elif replay and "momentum_buffer" in replay.slots and own.lr:
                scale = buffer_scale(own.rule.replace(lr=abs(own.lr), schedule=None), lent.rule, 0)
                value, error = replay.slots["momentum_buffer"]
                scaled = np.asarray(value * scale, value.dtype)
                buffer = Bounded(scaled, error * scale + 1e-6 * np.abs(scaled))
                replay.slots = replay.slots | {"momentum_buffer": buffer}
        return forked


def formula_differences(a: Rule, b: Rule, dtype: str = "float32") -> tuple[Difference, ...]:
    """All but the lr, which is compared step by step."""
    return differences(_without_lr(a), _without_lr(b), dtype)


@lru_cache(maxsize=64)
def _without_lr(rule: Rule) -> Rule:
    return rule.replace(lr=1.0, schedule=None)


def _unclipped(entry: Entry) -> Entry:
    return entry._replace(rule=entry.rule and _with_clip(entry.rule, None))


@lru_cache(maxsize=64)
def _with_clip(rule: Rule, clip: Clip | None, clip_eps: float = 0.0) -> Rule:
    return rule.replace(clip=clip, clip_eps=clip_eps)


@lru_cache(maxsize=64)
def _lent_rule(own: Rule | None, other: Rule, prepared: bool, owed: Clip | None) -> Rule:
    if owed and own and same_clip(own.clip, owed):
        other = _with_clip(other, own.clip, own.clip_eps)
    elif owed:
        other = _with_clip(other, owed)
    elif prepared:
        kept = {"clip": None, "maximize": False} if own is None else vars(own)
        other = other.replace(**{k: kept[k] for k in _PREPARING if k in kept})
    if own is None:
        return other
    if all(found.setting in STORAGE for found in formula_differences(own, other, "float64")):
        return own
    return other.replace(kahan=own.kahan, rounding=own.rounding)
