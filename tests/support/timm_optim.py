"""timm's optimizers without the rest of timm, which needs a torchvision that fits the torch."""

import importlib
import importlib.util
import pkgutil
import sys

_MODULES = {"RMSpropTF": "rmsprop_tf"}


def load(module):
    """A module of `timm.optim`, such as "lion", "lamb" or "rmsprop_tf"."""
    for package in ("timm", "timm.optim"):
        if package not in sys.modules:  # An empty package, whose `__init__` is never run.
            if not (spec := importlib.util.find_spec(package)):
                raise ModuleNotFoundError(f"No module named {package!r}")
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"timm.optim.{module}")


def resolve_name(path):
    """The optimizer that a dialect names, whether timm's or not."""
    package, _, name = path.rpartition(".")
    if package != "timm.optim":
        return pkgutil.resolve_name(path)
    return getattr(load(_MODULES.get(name, name.lower())), name)
