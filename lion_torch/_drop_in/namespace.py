"""Filling `lion_torch.optim` from the installed torch.optim and the rules' dialects."""

import inspect
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from lion_core import Rule
from lion_core._frontend import BUILT_IN

from .optimizer import DropIn
from .spelling import Spelling


def mirror(namespace: dict[str, Any]) -> None:
    """Give a package the names and the modules of torch.optim, with our classes for torch's."""
    package, ours = namespace["__name__"], dict[str, type]()
    for stock, kind in sorted(_shared().items(), key=lambda pair: len(pair[0].__mro__)):
        ours[stock.__name__] = _subclass(stock, kind, package, ours)
    public = {name: x for name, x in vars(torch.optim).items() if not name.startswith("_")}
    namespace |= public | ours | {"__all__": list(torch.optim.__all__)}
    for path, module in list(sys.modules.items()):
        parent, _, name = path.rpartition(".")
        if parent == "torch.optim" and not name.startswith("_"):
            sys.modules[f"{package}.{name}"] = _overlaid(module, ours)


def _shared() -> dict[type, type[Rule]]:
    """The rule of each of torch's classes that has one. An older torch has fewer."""
    paths = {k.dialects["torch"].optimizer: k for k in BUILT_IN.values() if "torch" in k.dialects}
    classes = {f"torch.optim.{name}": x for name, x in vars(torch.optim).items()}
    return {classes[path]: kind for path, kind in paths.items() if path in classes}


def _subclass(stock: Any, kind: type[Rule], package: str, earlier: Mapping[str, type]) -> type:
    """As in torch, an `AdamW` is an `Adam`."""
    parent = next((earlier[x.__name__] for x in stock.__mro__ if x.__name__ in earlier), DropIn)
    spelling, signature = Spelling(kind, stock), inspect.signature(stock.__init__)
    own = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in spelling.own.items()
    ]

    def __init__(self: DropIn, *args: Any, **kwargs: Any) -> None:
        DropIn.__init__(self, *args, **kwargs)

    vars(__init__)["__signature__"] = signature.replace(
        parameters=[*signature.parameters.values(), *own]
    )
    doc = (
        f"`torch.optim.{stock.__name__}`, with the step of "
        f'`lion_core.{kind._name}(like="torch")`.\n\n'
        f"That rule describes the arguments that follow torch's: {', '.join(spelling.own)}.\n\n"
        f"{stock.__doc__}"
    )
    members = {"__module__": package, "__doc__": doc, "__init__": __init__}
    return type(stock.__name__, (parent, stock), {**members, "_kind": kind, "_spelling": spelling})


def _overlaid(module: ModuleType, ours: Mapping[str, type]) -> ModuleType:
    """torch's own module, unless it holds a class that we replace, as `adamw` does."""
    replaced = {name: x for name, x in ours.items() if name in vars(module)}
    if not replaced:
        return module
    copy = ModuleType(module.__name__)
    vars(copy).update(vars(module) | replaced)
    return copy
