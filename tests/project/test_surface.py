"""Nothing becomes public by accident: surface.txt lists all that is."""

import importlib
import pkgutil

import pytest

from . import surface

#: In `__all__`, a star import would put them in place of the stock modules.
DROP_INS = {"lion_torch": ["optim"], "lion_jax": ["optax"]}


def test_the_public_surface_is_as_pinned():
    assert list(surface.lines()) == surface.PINNED.read_text().splitlines()


@pytest.mark.parametrize("package", surface.PACKAGES)
def test_nothing_else_is_public(package):
    module = importlib.import_module(package)
    inside = pkgutil.iter_modules(getattr(module, "__path__", []))
    names = [*dir(module), *(found.name for found in inside)]
    public = {*module.__all__, *DROP_INS.get(package, ())}
    assert {name for name in names if not name.startswith("_")} == public
