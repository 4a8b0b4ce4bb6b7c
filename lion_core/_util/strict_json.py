"""JSON that every reader takes the same way: no key twice, and a limit on nesting."""

import json
from typing import Any

MAX_DEPTH = 16


def loads(text: str | bytes, what: str, depth: int = MAX_DEPTH) -> Any:
    """Raises a ValueError that starts with `what`."""
    try:
        found = json.loads(text, object_pairs_hook=_without_repeats)
        level = [found]
        for _ in range(depth):
            nests = [x for x in level if type(x) in (dict, list)]
            level = [child for x in nests for child in (x.values() if type(x) is dict else x)]
        if not any(type(x) in (dict, list) for x in level):
            return found
    except RecursionError:
        pass
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        where = f"{error}, near {near!r}" if error.doc.strip() else "it is empty"
        raise ValueError(f"{what} is not valid JSON: {where}") from None
    except ValueError as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None
    raise ValueError(f"{what} is nested more than {depth} levels deep")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it has {key!r} twice")
        found[key] = value
    return found
