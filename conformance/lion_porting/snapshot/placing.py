"""Where a snapshot's tensors go in a model: the trained ones, frozen weights, and buffers."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lion_core._util.lazy import Lazy, Stored
from lion_core._util.lists import listed

from ..mapping import Known, Link, Matching, draft, explicit, layouts, match
from ..mapping.names import Words, words
from .contents import Snapshot

_Arrays = Mapping[str, np.ndarray]


class Model(NamedTuple):
    """The model that is to be restored.

    Attributes:
        tensors: Its whole state.
        trainable: Those that have gradients, whichever optimizer takes them.
        transient: Those that its own saved state leaves out.
    """

    known: Known
    tensors: Mapping[str, Stored]
    trainable: Collection[str] = ()
    transient: Collection[str] = ()


class Placing(NamedTuple):
    """By the model's names.

    Attributes:
        trained: The links along which the optimizer's state moves.
        links: Those, and the ones that move values alone.
        assumed: What the user should confirm.
    """

    trained: dict[str, Link]
    links: dict[str, Link]
    notes: list[str]
    assumed: list[str]


def place(
    snap: Snapshot, model: Model, targets: Collection[str], mapping: Any, weights: bool, whole: bool
) -> Placing:
    """Raises ValueError, with a mapping to edit, for what could have more than one place.

    Args:
        targets: The tensors that the optimizer trains.
        weights: The model's values are to be replaced, and need not be the snapshot's.
        whole: Also place the untrained tensors.
    """
    placer = _Placer(snap, model, targets, mapping, weights)
    links = placer.one_to_one() or placer.matched(whole)
    trained = {n: x for n, x in links.items() if n in targets and placer.trained >= set(x.sources)}
    if not trained:
        raise ValueError("there is nothing to restore: no tensor would receive state")
    return Placing(trained, links, placer.notes(links, trained), placer.assumed)


class _Placer:
    def __init__(
        self, snap: Snapshot, model: Model, targets: Collection[str], mapping: Any, weights: bool
    ) -> None:
        self.model, self.targets, self.weights = model, dict.fromkeys(targets).keys(), weights
        self.old, self.new = snap._model_state, Lazy(_readers(model.tensors))
        self.known = snap._header.known, model.known
        self.trained, self.transient = set(snap.weights), snap._header.transient
        self.entries = explicit.read(mapping, self.old, self.new)
        self.assumed: list[str] = []
        for name, entry in self.entries.items():
            if not weights and any((x in self.trained) != (name in targets) for x in entry.sources):
                raise ValueError(
                    f"mapping[{name!r}] names {listed(list(entry.sources))}, but only the "
                    f"optimizer {'here' if name in targets else 'of the snapshot'} trains it"
                )

    def one_to_one(self) -> dict[str, Link]:
        """A model with the very names, shapes and layers of the snapshot's needs no search."""
        old, new = self.known
        if not self.weights or self.entries or old.framework != new.framework:
            return {}
        shapes = {
            n: x.shape for n, x in self.model.tensors.items() if n not in self.model.transient
        }
        if shapes.keys() != self.old.keys() - self.transient or self.targets - self.trained:
            return {}
        if any(new.layouts.get(name, held) != held for name, held in old.layouts.items()):
            return {}
        if any(self.old[name].shape != shape for name, shape in shapes.items()):
            return {}
        links = {name: _unchanged(name, shape) for name, shape in shapes.items()}
        return links | self._incidentals(self.model.transient, {})

    def matched(self, whole: bool) -> dict[str, Link]:
        """Frozen weights are matched with the trained ones, among whose layers they lie."""
        spare = (
            {n for n in self.old if n not in self.trained and _is_incidental(n, self.old)},
            {n for n in self.new if n not in self.targets and _is_incidental(n, self.new)},
        )
        spare[0].update(self.transient)
        spare[1].update(self.model.transient)
        named = {source for entry in self.entries.values() for source in entry.sources}
        sources = [name for name in self.old if name not in spare[0] or name in named]
        names = [name for name in self.new if name not in spare[1] or name in self.entries]

        found = self._with_frozen(sources, names) if self.weights else None
        if found is None or found.problems.keys() & self.targets:
            entries = {n: x for n, x in self.entries.items() if self.trained.issuperset(x.sources)}
            trained, own = [n for n in sources if n in self.trained], _some(self.new, self.targets)
            alone = self._match(trained, own, entries, verify=not self.weights)
            is_whole = self.entries.keys() & self.targets <= entries.keys()
            found = alone if found is None or (is_whole and not alone.problems) else found
        self._check(found, found.problems.keys() & self.targets)
        found = self._without_thawed(found)
        self._check(found, found.problems.keys() & self.targets)
        links = self._noted(found)
        if whole:
            taken = {source for link in links.values() for source in link.sources} - named
            left = [name for name in names if name not in links and name not in self.targets]
            links |= self._untrained([n for n in sources if n not in taken], left, links)
            links |= self._incidentals(spare[1] - self.entries.keys(), links)
        return links

    def _with_frozen(self, sources: list[str], names: list[str]) -> Matching:
        roles = {"weight", "bias", *(words(x)[-1] for x in (*self.trained, *self.targets))}
        named = {source for entry in self.entries.values() for source in entry.sources}
        own = [n for n in names if words(n)[-1] in roles or n in self.entries]
        theirs = [n for n in sources if words(n)[-1] in roles or n in named]
        return self._match(theirs, _some(self.new, own), self.entries, verify=False)

    def _without_thawed(self, found: Matching) -> Matching:
        """A tensor that is trained only here would go on with no state, unless the user says so."""
        problems, drafts = dict(found.problems), dict(found.drafts)
        for name, link in found.links.items():
            is_meant = name in self.entries or self.trained.issuperset(link.sources)
            if name in self.targets and not is_meant:
                problems[name] = (
                    f"is {listed(list(link.sources))}, which the snapshot's run did not train. "
                    "Freeze it here too, or map it to take the weight without state"
                )
                drafts[name] = draft.choice_of_source(link.sources)
        return found._replace(problems=problems, drafts=drafts)

    def _untrained(
        self, sources: list[str], names: list[str], links: Mapping[str, Link]
    ) -> dict[str, Link]:
        """Buffers follow their layer. One that nothing could be for is left as it is."""
        free = set(sources)
        followers = {n: x for n, x in self._followers(names, links).items() if x in free}
        entries = {n: explicit.Entry((x,), None) for n, x in followers.items()} | self.entries
        read = {source for link in links.values() for source in link.sources}
        again = {x for name in names if name in entries for x in entries[name].sources}
        sources = [name for name in sources if name not in read or name in again]
        # A fresh mask or index may have another's values by chance, so these show none.
        blank = {name: np.broadcast_to(np.nan, self.model.tensors[name].shape) for name in names}
        found = self._match(sources, blank, entries, verify=False)
        problems, drafts = dict(found.problems), dict(found.drafts)
        for name, link in list(found.links.items()):
            # A buffer may be anything, so its size alone does not say which it is.
            if link.how == "structure" and words(name)[-1] != words(link.sources[0])[-1]:
                problems[name] = f"has the size of {link.sources[0]!r}, but not its name"
                drafts[name] = draft.choice_of_source(link.sources)
        asked = [n for n in problems if drafts[n] or n in entries or n in sources]
        self._check(found._replace(problems=problems, drafts=drafts), asked)
        return self._noted(found)

    def _incidentals(self, names: Iterable[str], links: Mapping[str, Link]) -> dict[str, Link]:
        """Those that the snapshot has too, in the same place and form."""
        followers = self._followers(names, links)
        pairs = ((name, followers.get(name, name)) for name in names)
        return {
            name: _unchanged(source, own.shape)
            for name, source in pairs
            if source in self.old
            and (own := self.model.tensors[name]).shape == (old := self.old[source]).shape
            and own.dtype == old.dtype
        }

    def _followers(self, names: Iterable[str], links: Mapping[str, Link]) -> dict[str, str]:
        """For each, the source with its role in the layer that its own layer comes from."""
        layers = {_path(name)[:-1]: _path(link.sources[0])[:-1] for name, link in links.items()}
        paths = [(_path(name), name) for name in self.old if name not in self.trained]
        counts, sources = Counter(path for path, _ in paths), dict(paths)
        wanted = {
            name: (*layers[path[:-1]], path[-1])
            for name in names
            if (path := _path(name))[:-1] in layers
        }
        return {name: sources[path] for name, path in wanted.items() if counts[path] == 1}

    def _match(
        self, sources: Iterable[str], new: _Arrays, entries: Mapping[str, Any], verify: bool
    ) -> Matching:
        old = _some(self.old, sources)
        own = explicit.Entries({name: x for name, x in entries.items() if name in new})
        same = self.known[0].framework == self.known[1].framework
        return match(
            old, new, own, verify=verify, same_framework=same, conventions=True, known=self.known
        )

    def _check(self, found: Matching, needed: Collection[str]) -> None:
        try:
            found._replace(
                problems={n: x for n, x in found.problems.items() if n in needed}
            ).check()
        except ValueError as error:
            hints = ["If the weights are not ported yet, pass weights=True."] * (not self.weights)
            frozen = [n for n in self.old if n not in self.trained and words(n)[-1] == "weight"]
            if frozen and not self.weights:
                hints.append(f"The snapshot has no state for {listed(frozen)}.")
            hints.append(
                'Settle these with mapping=: a dict like this one, or its file, without a "?".'
            )
            drafts = draft.text({n: x for n, x in found.drafts.items() if n in needed})
            raise ValueError("\n".join([str(error), *hints, drafts])) from None

    def _noted(self, found: Matching) -> dict[str, Link]:
        self.assumed += [
            f"{name!r}: ({found.links[name].sources[0]!r}, {other})"
            for name, other in found.assumed.items()
        ]
        return dict(found.links)

    def notes(self, links: Mapping[str, Link], trained: Mapping[str, Link]) -> list[str]:
        skipped = {name for name, entry in self.entries.items() if not entry.sources}
        notes, passed = self._unused_state(trained), {*skipped, *self.targets, *links}
        if self.weights:
            passed.update(self.model.transient)
            missed = [n for n in self.new if n not in passed and not _is_incidental(n, self.new)]
            lack = "weights, since the snapshot has none for them"
        else:
            missed = [name for name in self.model.trainable if name not in passed]
            lack = "state, since the optimizer does not train them"
        if missed:
            shown = listed(sorted(missed))
            notes.insert(0, f"{len(missed)} of the model's tensors get no {lack}: {shown}")
        if not self.weights:
            return notes
        read = {*self.trained, *self.transient, *(x for y in links.values() for x in y.sources)}
        lost = [n for n in self.old if n not in read and not _is_incidental(n, self.old)]
        if lost and skipped.issubset(self.targets):
            is_bare = self.known[1].framework == "jax" and len(self.new) == len(self.targets)
            hint = ": pass batch_stats=" * is_bare
            notes.append(f"the snapshot's untrained {listed(lost)} go nowhere{hint}")
        return notes

    def _unused_state(self, links: Mapping[str, Link]) -> list[str]:
        read = Counter[str]()
        for name, link in links.items():
            read.update(dict.fromkeys(link.sources, 0 if link.whole else self.new[name].size))
        unused = [name for name in self.old if name in self.trained and name not in read]
        notes = [f"the snapshot's state for {listed(unused)} goes nowhere"] if unused else []
        whole = {link.sources[0] for link in links.values() if link.whole}
        if cut := [
            name for name, n in read.items() if name not in whole and n < self.old[name].size
        ]:
            notes.append(f"a part of the snapshot's state for {listed(cut)} goes nowhere")
        return notes


def _is_incidental(name: str, arrays: Mapping[str, np.ndarray]) -> bool:
    """What a port does without: a norm's count of batches, random state, and a causal mask."""
    own = words(name)
    if own[-1] == "num_batches_tracked" or "rngs" in own:
        return True
    if not (own[-1] == "bias" or "mask" in own[-1] or own[-1] == "tril"):
        return False
    shape = (array := arrays[name]).shape
    if len(shape) < 2 or shape[-1] < 2 or not array.size == shape[-1] ** 2 == shape[-2] ** 2:
        return False
    is_corner = array.reshape(shape[-2:]) == array.flat[shape[-1] - 1]
    return np.array_equal(is_corner, ~np.tri(shape[-1], dtype=bool))


def _path(name: str) -> Words:
    """Without flax's collection, which is all that sets a layer's statistics apart."""
    own = words(name)
    return own[1:] if own[1:] and own[0] in ("params", "batch_stats") else own


def _unchanged(source: str, shape: tuple[int, ...]) -> Link:
    return Link((source,), layouts.unchanged(shape), True, "name", False)


def _readers(tensors: Mapping[str, Stored]) -> dict[str, Any]:
    return {name: partial(np.asarray, tensor) for name, tensor in tensors.items()}


def _some(arrays: Mapping[str, np.ndarray], names: Iterable[str]) -> Lazy:
    return Lazy({name: partial(arrays.__getitem__, name) for name in names})
