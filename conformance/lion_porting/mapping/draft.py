"""A mapping to edit, for the tensors that are not settled. Each "?" marks a choice."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .conventions import QKV, Model, Tensor
from .layouts import Layout

_CANDIDATES, _ENTRIES = 6, 60
_NUMBER = re.compile(r"\d+")


def choice_of_source(candidates: Sequence[str]) -> list[str]:
    return list(candidates[: 8 * _CANDIDATES])


def choice_of_layout(source: str, options: Sequence[Layout], reordered: str) -> dict[str, Any]:
    first = options[0]
    flips = " or ".join(
        str(list(x.flipped)) for x in options[:_CANDIDATES] if x.split == first.split
    )
    orders = " or ".join(str(list(x.axes)) for x in options[:_CANDIDATES] if x.split == first.split)
    entry: dict[str, Any] = {"from": source}
    if reordered:
        entry["split"] = f"? {list(first.split)}, with the {reordered}' axis split as in the image"
        orders = "the order of those axes here"
    elif first.split != first.source_shape:
        entry["split"] = first.split
    entry["transpose"] = f"? {orders}"
    if any(x.flipped for x in options):
        entry["flip"] = f"? {flips}, as for transpose"
    return entry | {"reshape": first.shape}


def with_fused(drafts: Mapping[str, Any], sources: list[Tensor], targets: Model) -> dict[str, Any]:
    """Where no tensor of its size is left, a query, key and value may be one in the other model."""
    found, by_size = dict(drafts), defaultdict(list)
    open_ = [targets[name] for name, draft in drafts.items() if draft == []]
    for name, parts in [*((x.name, [x]) for x in sources), *_triples(sources)]:
        by_size[len(parts), sum(x.size for x in parts)].append(name)
    found |= {x.name: choice_of_source(by_size[3, x.size]) for x in open_}
    for name, parts in _triples(open_):
        if fitting := by_size[1, sum(x.size for x in parts)]:
            found[name] = choice_of_source(fitting)
            for part in parts:
                del found[part.name]
    return found


def _triples(tensors: list[Tensor]) -> Iterator[tuple[str, list[Tensor]]]:
    """Each query, key and value, with the pattern in braces that names them."""
    layers = defaultdict(list)
    for purpose in QKV:
        for tensor in (x for x in tensors if x.purpose == purpose):
            layers[tensor.layer[:-1], tensor.kind].append(tensor)
    for parts in (own for own in layers.values() if len(own) == len(QKV)):
        columns = zip(*(re.split(r"([./])", x.name) for x in parts), strict=False)
        yield "".join(x[0] if len(set(x)) == 1 else f"{{{','.join(x)}}}" for x in columns), parts


def text(drafts: Mapping[str, Any]) -> str:
    """JSON, with one pattern for the tensors that differ only in their block's number."""
    series: dict[str, dict[str, Any]] = {}
    for name, draft in drafts.items():
        series.setdefault(_starred(name), {})[name] = draft
    entries: dict[str, Any] = {}
    for pattern, own in series.items():
        general = [_generalised(name, draft) for name, draft in own.items()]
        if len(own) > 1 and general[0] is not None and all(x == general[0] for x in general):
            own = {pattern: general[0]}
        entries |= {name: _shown(draft) for name, draft in own.items()}
    lines = [f"  {json.dumps(name)}: {json.dumps(x)}" for name, x in entries.items()]
    rest = f"\nand {len(lines) - _ENTRIES} more entries" * (len(lines) > _ENTRIES)
    return "{\n" + ",\n".join(lines[:_ENTRIES]) + "\n}" + rest


def _starred(name: str) -> str:
    return _NUMBER.sub("*", name, count=1)


def _generalised(name: str, draft: Any) -> Any:
    if isinstance(draft, list):
        return list(dict.fromkeys(x for x in map(_starred, draft) if "*" in x)) or None
    same_number = _NUMBER.findall(name)[:1] == _NUMBER.findall(draft["from"])[:1]
    return draft | {"from": _starred(draft["from"])} if same_number else None


def _shown(draft: Any) -> Any:
    if not isinstance(draft, list):
        return draft
    return f"? {' or '.join([*draft[:_CANDIDATES], *['...'] * (len(draft) > _CANDIDATES), 'null'])}"
