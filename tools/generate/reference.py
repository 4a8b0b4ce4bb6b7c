"""docs/reference/api.md: each public module, function and class, from its docstring."""

import importlib
import inspect
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from lion_core import Rule
from lion_core._define.registry import BUILT_IN
from lion_porting.audit import Audit
from lion_porting.trace.recording import Recording

from . import docstrings

_HEAD = """# API reference

This page is generated from the docstrings. [The rules](rules.md) has the optimizers and their
settings, and [Commands](commands.md) has `lion-suite`. A setting that is left at `DEFAULT` comes
from the dialect that `like=` names, or else from the rule."""
_MODULES = (
    "lion_core",
    "lion_core.extend",
    "lion_torch.optim",
    "lion_torch",
    "lion_jax.optax",
    "lion_jax",
    "lion_tf.optimizers",
    "lion_tf",
    "lion_conformance",
)
_DROP_INS = ("lion_torch.optim", "lion_jax.optax", "lion_tf.optimizers")
#: What `audit` and `record` return. Users never name these classes.
_RESULTS = {"An audit": Audit, "A recording": Recording}
_WIDTH = 88


def page() -> str:
    blocks, seen = [_HEAD], []
    for name in _MODULES:
        module = importlib.import_module(name)
        blocks += [f"## {name}", *docstrings.parsed(module).paragraphs]
        if name in _DROP_INS:
            names = ", ".join(f"`{key}`" for key in _replaced(module))
            blocks.append(f"These take our step: {names}.")
            continue
        things = {key: getattr(module, key) for key in module.__all__}
        optimizers = [key for key, thing in things.items() if _is_optimizer(name, key, thing)]
        if name != "lion_core":  # The page of rules has its arguments.
            blocks += _optimizers(name, {key: things[key] for key in optimizers})
        for key, thing in things.items():
            if _is_ours(thing) and key not in optimizers and thing not in seen:
                seen.append(thing)
                blocks += [f"### {name.replace('lion_core.extend', 'ex')}.{key}"]
                blocks += [_signature(key, thing), *_body(thing)]
    blocks.append("## Results of audit and record")
    for title, kind in _RESULTS.items():
        blocks += [f"### {title}", *_body(kind)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _is_ours(thing: Any) -> bool:
    return (inspect.isclass(thing) or inspect.isroutine(thing)) and "lion_" in (
        getattr(thing, "__module__", None) or ""
    )


def _is_optimizer(module: str, key: str, thing: Any) -> bool:
    is_named_so = key.replace("_", "").lower() in {name.lower() for name in BUILT_IN}
    return is_named_so and (inspect.isclass(thing) or module == "lion_jax")


def _replaced(module: Any) -> Iterator[str]:
    """The names in a drop-in module that are not stock's: they take our settings."""
    for key in dir(module):
        thing = getattr(module, key, None)
        if key == "contrib":
            yield from (f"contrib.{name}" for name in _replaced(thing))
        elif "rounding" in _arguments(thing):
            yield key


def _arguments(thing: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(thing).parameters
    except (TypeError, ValueError):  # A module, a constant or a type alias.
        return {}


def _optimizers(module: str, things: dict[str, Any]) -> Iterator[str]:
    """Each one's arguments in that framework's names, with those that all have said once."""
    if not things:
        return
    each = [_arguments(thing) for thing in things.values()]
    keywords = [name for name, x in each[0].items() if x.kind is x.KEYWORD_ONLY]
    shared = [name for name in keywords if all(name in its for its in each)]
    yield f"### {module}'s optimizers"
    yield f"The settings are optional. Each also takes {', '.join(f'`{name}`' for name in shared)}."
    calls = [_call(key, things[key], shared).replace("=DEFAULT", "") for key in sorted(things)]
    yield "\n".join(["```text", *map(_wrapped, calls), "```"])


def _body(thing: Any) -> Iterator[str]:
    paragraphs, fields, outcomes = docstrings.parsed(thing)
    yield from paragraphs
    yield "\n".join(f"- `{name}`: {text}" for name, text in fields.items())
    yield from (f"*{name}:* {text}" for name, text in outcomes.items())
    if inspect.isclass(thing):
        yield from _members(thing)


def _members(kind: type) -> Iterator[str]:
    """Its documented methods and properties, without those that it has as a `Rule`."""
    for key in sorted(dir(kind)):
        member = inspect.getattr_static(kind, key)
        is_inherited = kind is not Rule and issubclass(kind, Rule) and hasattr(Rule, key)
        if key.startswith("_") or is_inherited or not member.__doc__:
            continue
        if isinstance(member, property | cached_property):
            yield from (f"#### {kind.__name__}.{key}", *_body(member))
        elif _is_ours(method := getattr(kind, key, None)):
            yield from (f"#### {kind.__name__}.{key}", _signature(key, method), *_body(method))


def _signature(name: str, thing: Any) -> str:
    """Without annotations. A class that users do not build shows none."""
    if inspect.isclass(thing) and (thing.__init__.__doc__ or "").startswith("Private"):
        return ""
    return f"```py\n{_wrapped(_call(name, thing))}\n```"


def _call(name: str, thing: Any, without: Sequence[str] = ()) -> str:
    kept = [
        x.replace(annotation=x.empty)
        for x in _arguments(thing).values()
        if x.name not in ("self", "cls", *without) and not x.name.startswith("_")
    ]
    return f"{name}{inspect.Signature(kept)}".replace("<factory>", "{}").replace("'", '"')


def _wrapped(call: str) -> str:
    return textwrap.fill(call, _WIDTH, subsequent_indent="    ", break_on_hyphens=False)
