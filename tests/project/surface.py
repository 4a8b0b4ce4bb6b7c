"""The public surface as lines of text. `python -m tests.project.surface` rewrites surface.txt."""

import argparse
import dataclasses
import importlib
import inspect
from pathlib import Path

from lion_conformance import _cli

PINNED = Path(__file__).with_name("surface.txt")
PACKAGES = ("lion_core", "lion_torch", "lion_tf", "lion_jax", "lion_conformance")


def _signature(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(bare))


def _members(label, kind):
    """What our own classes define, without what they inherit from a framework."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("lion_")]
    fields = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    for name in sorted({name for base in ours for name in vars(base)} - set(fields)):
        if not name.startswith("_"):
            member = getattr(kind, name)
            yield f"{label}.{name}{_signature(member) if inspect.isroutine(member) else ''}"


def _flags():
    parser = _cli._parser()
    (commands,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    for command, own in commands.choices.items():
        for action in own._actions:
            name = "/".join(action.option_strings) or action.dest.upper()
            choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
            yield f"lion-suite {command} {name}{choices}"


def lines():
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in sorted(module.__all__):
            member, label = getattr(module, name), f"{package}.{name}"
            yield label + _signature(member)
            if inspect.isclass(member):
                yield from _members(label, member)
    yield from _flags()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in lines()))
