"""Every call that version 0.1.0 accepted is still accepted, and a break would be noticed."""

import argparse
import hashlib
import inspect
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import lion_core
import lion_jax
import lion_tf
import lion_torch

from . import released, surface

FROZEN = Path(__file__).with_name("surface-0.1.0.txt")
LINES = FROZEN.read_text().splitlines()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return released.results(tmp_path_factory.mktemp("traces"))


@pytest.fixture
def parser():
    return surface.parser()


@pytest.fixture
def breaks(parser, results):
    return lambda **other: "\n".join(released.breaks(LINES, parser, results | other))


def test_the_frozen_file_is_the_release_s():
    digest = hashlib.sha256("\n".join(LINES).encode()).hexdigest()
    assert digest == "01687300923126a836372066baff413f544197038a3c090f0ae58bacb4650e2a"


def test_every_released_call_is_accepted(breaks):
    assert breaks() == ""


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda optimizer, model, scheduler=None, more=1, *, most=2: 0, None),
        (lambda optimizer, model=None, scheduler=None, **more: 0, None),
        (lambda model, optimizer, scheduler=None: 0, "by position"),
        (lambda optimizer, model, more=1, scheduler=None: 0, "by position"),
        (lambda optimizer, model, *, scheduler=None: 0, "by position"),
        (lambda optimizer, /, model, scheduler=None: 0, "takes no keyword optimizer"),
        (lambda optimizer, model, schedule=None: 0, "takes no keyword scheduler"),
        (lambda optimizer, model, scheduler: 0, "scheduler no longer defaults to None"),
        (lambda optimizer, model, scheduler=(): 0, "scheduler no longer defaults to None"),
        (lambda optimizer, model, scheduler=None, *, more: 0, "needs more"),
    ],
)
def test_a_signature_may_only_grow(function, message, breaks, monkeypatch):
    monkeypatch.setattr(lion_torch, "snapshot", function)
    assert message in breaks() if message else breaks() == ""


def lion_with(changed):
    """A Lion whose calls are answered with other arguments."""
    lion = lion_core.Lion

    def make(**arguments):
        return lion(**changed(arguments))

    make.__signature__ = inspect.signature(lion)
    return make


def swapped(old, new):
    return lion_with(lambda given: {k: new if v == old else v for k, v in given.items()})


PLANTED = {
    "lion_jax does not export yogi": (lion_jax, "__all__", set(lion_jax.__all__) - {"yogi"}),
    "lion_tf.from_rule: takes no **keras_options": (lion_tf, "from_rule", lambda rule: 0),
    "lion_core.Snapshot.save: takes no keyword slot_dtype": (
        lion_core.Snapshot,
        "save",
        lambda self, path: 0,
    ),
    "lion_core.Snapshot.count: is gone": (lion_core, "Snapshot", type("Snapshot", (), {})),
    "lion_jax.State: is no longer a tuple": (lion_jax, "State", type("State", (), {})),
    "lion_core.Clip: is not what pickles find": (sys.modules, "lion_core._clip", {"Clip": 0}),
    "lr is 0.5 with like=None": (lion_core, "Lion", partial(lion_core.Lion, lr=0.5)),
    "lr is 0.0001 with like='keras'": (lion_core, "Lion", swapped("keras", None)),
    "'no such dialect'": (lion_core, "Lion", swapped("timm", "no such dialect")),
    "'no such scale'": (lion_core, "Lion", swapped("squared", "no such scale")),
}


@pytest.mark.parametrize("message", PLANTED)
def test_a_planted_break_is_named(message, breaks, monkeypatch):
    owner, name, value = PLANTED[message]
    if owner is sys.modules:
        monkeypatch.setitem(owner, name, SimpleNamespace(__spec__=None, **value))
    else:
        monkeypatch.setattr(owner, name, value)
    assert message in breaks()


def test_a_method_that_a_result_lacks_is_named(breaks):
    assert "no attribute 'next'" in breaks(**{"lion_tf.functional": SimpleNamespace()})


def commands_of(parser):
    return next(a for a in parser._actions if isinstance(a, argparse._SubParsersAction)).choices


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"option_strings": ["--hardware", "--device"], "choices": ["cpu", "cuda", "tpu"]}, None),
        ({"option_strings": ["--hardware"]}, "takes no --device"),
        ({"choices": ["cpu"]}, "--device takes fewer values"),
        ({"nargs": 2}, "--device takes another number of values"),
        ({"default": "cuda"}, "--device has another default"),
        ({"required": True}, "needs device"),
    ],
)
def test_a_flag_may_only_grow(change, message, parser, breaks):
    vars(commands_of(parser)["check"]._option_string_actions["--device"]).update(change)
    assert breaks() == (f"lion-suite check: {message}" if message else "")


def test_a_command_may_not_go(parser, breaks):
    del commands_of(parser)["inspect"]
    assert breaks() == "lion-suite inspect: is gone"
