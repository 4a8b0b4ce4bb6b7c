"""One rule from each tensor's own, which finds those tensors in another framework's model too."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from lion_core import NoDecay, Part, Partition, Rule
from lion_core._util.lists import listed, sharing

from ..mapping import draft
from ..mapping.layouts import Shape
from ..mapping.outline import possible_sources

Shapes = Mapping[str, Shape]
_Selector = TypeVar("_Selector", NoDecay, Part)


@dataclass(frozen=True, eq=False)
class _Groups:
    """A snapshot's tensors, and the number of the group that each is in."""

    shapes: Shapes
    numbers: Mapping[str, int]
    mapping: Any
    known: dict[Any, dict[str, int]] = field(default_factory=dict)

    def numbers_in(self, model: Shapes) -> dict[str, int]:
        if (key := tuple(model.items())) not in self.known:
            self.known[key] = self._numbers_in(model)
        return self.known[key]

    def _numbers_in(self, model: Shapes) -> dict[str, int]:
        sources = possible_sources(self.shapes, model, self.mapping)
        found = {name: {self.numbers[x] for x in own} for name, own in sources.items()}
        if open_ := [name for name, numbers in found.items() if len(numbers) != 1]:
            choices = draft.text({name: draft.choice_of_source(sources[name]) for name in open_})
            raise ValueError(
                f"the recipe has several groups, and cannot tell which is for {listed(open_)}.\n"
                'Use snap.recipe_with(mapping): a dict like this one, or its file, without a "?".\n'
                + choices
            )
        return {name: min(numbers) for name, numbers in found.items()}


class Origin(NamedTuple):
    """The group of a snapshot that a `NoDecay` or a `Part` stands for."""

    groups: _Groups
    number: int

    def no_decay(self, model: Shapes) -> NoDecay | None:
        """Selects this group among the model's tensors."""
        own = self._members(model)
        if own and own == {name for name, shape in model.items() if len(shape) < 2}:
            return NoDecay(max_rank=1)
        return NoDecay(_patterns(own, model)) if own else None

    def part(self, rule: Rule, model: Shapes) -> Part:
        """Likewise. The last part takes the rest, and one that has no tensor keeps its place."""
        if self.number == max(self.groups.numbers.values()):
            return Part(rule)
        if own := self._members(model):
            return Part(rule, _patterns(own, model))
        return Part(rule, min_rank=1 + max(map(len, model.values()), default=0))

    def _members(self, model: Shapes) -> set[str]:
        return {n for n, number in self.groups.numbers_in(model).items() if number == self.number}


def recipe(rules: Mapping[str, Rule], shapes: Shapes, mapping: Any) -> Rule:
    """The simplest that gives each of these tensors its rule."""
    groups = sorted(sharing(rules), key=lambda x: (not x[0].slots, not x[0].weight_decay))
    first = groups[0][0]
    if len(groups) == 1:
        return first
    numbers = {name: number for number, (_, names) in enumerate(groups) for name in names}
    source = _Groups(shapes, numbers, mapping, {tuple(shapes.items()): numbers})
    origins = [Origin(source, number) for number in range(len(groups))]
    if len(groups) == 2 and first.excluded_from_decay() == groups[1][0]:
        return first.replace(no_decay=_marked(origins[1].no_decay(shapes), origins[1]))
    shared = {
        name: getattr(first, name)
        for name in ("schedule", "clip")
        if all(getattr(rule, name) == getattr(first, name) for rule, _ in groups)
    }
    bare = [rule.replace(**dict.fromkeys(shared)) for rule, _ in groups]
    parts = [_marked(x.part(rule, shapes), x) for rule, x in zip(bare, origins, strict=True)]
    return Partition(parts, **shared)


def _marked(selector: _Selector | None, origin: Origin) -> _Selector | None:
    object.__setattr__(selector, "_origin", origin)
    return selector


def _patterns(chosen: Collection[str], names: Collection[str]) -> list[str]:
    """For each chosen name, its shortest ending that no other has: with any numbers if possible."""
    endings = {name: _endings(name) for name in names}
    outcomes = defaultdict(set)
    for name, own in endings.items():
        for ending in own:
            outcomes[ending].add(name in chosen)
    shortest = (next(x for x in endings[name] if outcomes[x] == {True}) for name in chosen)
    return sorted(set(shortest))


def _endings(name: str) -> list[str]:
    starts = [0, *(found.end() for found in re.finditer(r"[./]", name))]
    exact = [f"(^|[./]){re.escape(name[start:])}$" for start in reversed(starts)]
    return [*(re.sub(r"\d+", r"\\d+", x) for x in exact), *exact, f"^{re.escape(name)}$"]
