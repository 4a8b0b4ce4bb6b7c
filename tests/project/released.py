"""Holding today's objects to a released surface file. Each function yields what no longer works.

Additions pass, and so does a class that has moved or changed its private bases.
"""

import argparse
import ast
import dataclasses
import importlib
import inspect
import re
from functools import reduce
from inspect import Parameter

import keras
import torch

import lion_core
import lion_tf
import lion_torch

_BASES = {
    "object": object,
    "tuple": tuple,
    "lion_core.Rule": lion_core.Rule,
    "torch.Optimizer": torch.optim.Optimizer,
    "keras.Optimizer": keras.optimizers.Optimizer,
}
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def results(folder):
    """What the functions return whose result has methods, but no public class."""
    weight, variable = torch.ones(1, requires_grad=True), keras.Variable([1.0], name="w")
    with (
        lion_torch.record(lion_torch.Lion([weight]), folder / "torch", {"w": weight}) as of_torch,
        lion_tf.record(lion_tf.Lion(), folder / "keras", [variable]) as of_keras,
    ):
        return {
            "lion_torch.record": of_torch,
            "lion_tf.record": of_keras,
            "lion_tf.functional": lion_tf.functional(lion_core.Lion()),
        }


def breaks(lines, parser, results):
    defaults = {}
    for line in (line for line in lines if not line.startswith("lion-suite")):
        try:
            found = list(_line_breaks(line, defaults, results))
        except (AttributeError, ImportError, TypeError, ValueError) as error:
            found = [repr(error)]
        yield from (f"{line.partition('(')[0].split()[0]}: {each}" for each in found)
    yield from _command_breaks([line for line in lines if line.startswith("lion-suite")], parser)


def _line_breaks(line, defaults, results):
    if found := re.fullmatch(r"(\S+) extends (\S+), and is pickled as (\S+)\.(\w+)", line):
        label, base, module, name = found.groups()
        if not issubclass(_find(label), _BASES[base]):
            yield f"is no longer a {base}"
        if getattr(importlib.import_module(module), name) is not _find(label):
            yield f"is not what pickles find under {module}.{name}"
    elif found := re.fullmatch(r"([\w.]+)\((?:like='(.+)')?\) has (.*)", line):
        label, like, settings = found.groups()
        settings = eval(settings, {"Clip": lion_core.Clip})
        rule = _find(label)(like=like)
        for name, value in (defaults.setdefault(label, settings) | settings).items():
            if getattr(rule, name) != value:
                yield f"{name} is {getattr(rule, name)!r} with like={like!r}, not {value!r}"
    elif found := re.fullmatch(r"(\S+)\.(\w+) is one of (.*)", line):
        label, setting, choices = found.groups()
        for choice in ast.literal_eval(choices):
            _find(label)(**{setting: choice})
    elif found := re.fullmatch(r"([\w.]+)\(\.\.\.\)\.(\w+)\((.*)\)", line):
        yield from _call_breaks(found[3], getattr(results[found[1]], found[2]))
    elif found := re.fullmatch(r"([\w.]+)\((.*)\)", line):
        yield from _call_breaks(found[2], _find(found[1]))
    else:
        label, _, name = line.rpartition(".")
        owner = _find(label)
        fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
        if name not in {*dir(owner), *(field.name for field in fields)}:
            yield "is gone"


def _find(label):
    package, *names = label.split(".")
    module = importlib.import_module(package)
    if names and names[0] not in module.__all__:
        raise AttributeError(f"{package} does not export {names[0]}")
    return reduce(getattr, names, module)


class _Default:
    def __repr__(self):
        return "DEFAULT"


def _call_breaks(arguments, function):
    old = inspect.signature(eval(f"lambda {arguments}: 0", {"DEFAULT": _Default()})).parameters
    new = {n: p for n, p in inspect.signature(function).parameters.items() if n != "self"}
    before, after = ([n for n, p in side.items() if p.kind in _POSITIONAL] for side in (old, new))
    if after[: len(before)] != before:
        yield f"takes {after} by position, not {before}"
    for name, was in old.items():
        now = new.get(name)
        if was.kind in _VARIADIC:
            if not any(p.kind is was.kind for p in new.values()):
                yield f"takes no {was}"
        elif now is None or now.kind in (Parameter.POSITIONAL_ONLY, *_VARIADIC):
            yield f"takes no keyword {name}"
        elif was.default is not was.empty and repr(now.default) != repr(was.default):
            yield f"{name} no longer defaults to {was.default!r}"
    for name, now in new.items():
        if name not in old and now.default is now.empty and now.kind not in _VARIADIC:
            yield f"needs {name}"


def _command_breaks(lines, parser):
    commands = {}
    for line in lines:
        command, name, about = re.fullmatch(r"([a-z -]+?) (--\S+|[A-Z]+)(.*)", line).groups()
        commands.setdefault(command, {})[name] = dict(re.findall(r"(\w+)=(\[.*?\]|\S+)", about))
    (chooser,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    parsers = {f"lion-suite {name}": own for name, own in chooser.choices.items()}
    for command, released in commands.items():
        if own := (parsers | {"lion-suite": parser}).get(command):
            actions = [action for action in own._actions if action is not chooser]
            yield from (f"{command}: {each}" for each in _flag_breaks(released, actions))
        else:
            yield f"{command}: is gone"


def _flag_breaks(released, actions):
    by_name = {name: action for action in actions for name in action.option_strings}
    positional = [action for action in actions if not action.option_strings]
    by_name |= zip((name for name in released if name.isupper()), positional, strict=False)
    for name, was in released.items():
        if (now := by_name.get(name)) is None:
            yield f"takes no {name}"
            continue
        if str(now.nargs) != was.get("nargs", "None"):
            yield f"{name} takes another number of values"
        if now.nargs != 0 and str(now.default) != was.get("default", "None"):
            yield f"{name} has another default"
        choices = ast.literal_eval(was.get("choices", "None"))
        if now.choices is not None and (choices is None or set(choices) - set(now.choices)):
            yield f"{name} takes fewer values"
    needed = [by_name.get(name) for name, was in released.items() if "required" in was]
    yield from (f"needs {a.dest}" for a in actions if a.required and a not in needed)
