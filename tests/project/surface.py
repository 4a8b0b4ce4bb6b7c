"""The public surface as lines of text. `python -m tests.project.surface` rewrites surface.txt."""

import argparse
import dataclasses
import importlib
import inspect
from pathlib import Path

import lion_core
from lion_conformance import _cli
from lion_core._util.checks import DEFAULT
from lion_jax._drop_in.factories import factories
from lion_torch import optim
from tests.support.rules import BUILT_IN

PINNED = Path(__file__).with_name("surface.txt")
PACKAGES = (
    "lion_core",
    "lion_core.extend",
    "lion_torch",
    "lion_tf",
    "lion_jax",
    "lion_conformance",
)
#: Users get these from our functions, or choose a subclass. Their constructors may change.
NOT_CONSTRUCTED = ("Rule", "Snapshot", "Report", "Identification", "Translation", "Symbol", "Slots")


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def _is_ours(kind):
    return inspect.isclass(kind) and kind.__module__.startswith("lion_")


def _is_exported(kind):
    modules = map(importlib.import_module, PACKAGES)
    return any(getattr(x, kind.__name__, None) is kind for x in modules if "." not in x.__name__)


def _public_base(kind):
    return next(base for base in kind.__mro__[1:] if not _is_ours(base) or _is_exported(base))


def _members(label, kind, known=()):
    """What a class adds to its public base, beside the `known` names."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    names = {*dir(kind), *(field.name for field in fields)}
    for name in sorted(names - {*dir(_public_base(kind)), *known}):
        if not name.startswith("_") or name == "__enter__":
            member = getattr(kind, name, None)
            yield f"{label}.{name}{_signature(member) if inspect.isroutine(member) else ''}"


def _class(label, kind):
    if kind.__name__ in NOT_CONSTRUCTED:
        yield label
        yield from _members(label, kind)
        return
    yield label + _signature(kind)
    base = _public_base(kind)
    parent = f"{base.__module__.partition('.')[0]}.{base.__name__}".removeprefix("builtins.")
    yield f"{label} extends {parent}, and is pickled as {kind.__module__}.{kind.__name__}"
    yield from _members(label, kind, inspect.signature(kind).parameters)


def _function(label, function):
    yield label + _signature(function)
    result = inspect.signature(function).return_annotation
    if _is_ours(result) and not _is_exported(result):
        yield from _members(f"{label}(...)", result)


def _settings(name):
    """What DEFAULT stands for in every signature, and the values that an option takes."""
    kind, label = getattr(lion_core, name), f"lion_core.{name}"
    plain = {setting: getattr(kind(), setting) for setting in kind._settings()}
    yield f"{label}() has {plain}"
    for like in BUILT_IN[name].dialects:
        own = {setting: getattr(kind(like=like), setting) for setting in plain}
        yield f"{label}(like={like!r}) has { {k: v for k, v in own.items() if v != plain[k]} }"
    for setting, about in kind._settings().items():
        if choices := getattr(about.check, "choices", None):
            yield f"{label}.{setting} is one of {choices}"


def _optax_options():
    """What `lion_jax.optax` adds to the installed optax's signatures."""
    for path, factory in factories(BUILT_IN).items():
        added = inspect.signature(factory).parameters.values()
        names = ", ".join(x.name for x in added if x.default is DEFAULT)
        yield f"lion_jax.{path} adds {names or 'nothing'}"


def _torch_options():
    """What `lion_torch.optim` adds to the installed torch's signatures."""
    for name, member in sorted(vars(optim).items()):
        if _is_ours(member):
            yield f"lion_torch.optim.{name} adds {member._spelling.own}"


def _flags(label, command_line):
    for action in command_line._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, own in action.choices.items():
                yield from _flags(f"{label} {command}", own)
        elif not isinstance(action, argparse._HelpAction):
            about = {
                "nargs": action.nargs,
                "choices": action.choices and list(action.choices),
                "default": None if action.nargs == 0 else action.default,
                "required": action.required or None,
            }
            name = "/".join(action.option_strings) or action.dest.upper()
            yield " ".join([label, name, *(f"{k}={v}" for k, v in about.items() if v is not None)])


def parser():
    return _cli._parser()


def lines():
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in sorted(module.__all__):
            member = getattr(module, name)
            if inspect.isclass(member):
                yield from _class(f"{package}.{name}", member)
            elif inspect.isfunction(member):
                yield from _function(f"{package}.{name}", member)
            else:
                yield f"{package}.{name}"
    for name in sorted(BUILT_IN):
        yield from _settings(name)
    yield from _optax_options()
    yield from _torch_options()
    yield from _flags("lion-suite", parser())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in lines()))
