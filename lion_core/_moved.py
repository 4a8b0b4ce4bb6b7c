"""Modules that released pickles name, and that have moved since."""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from typing import Any

#: What was inside a package has moved with it, unless it has a row of its own.
MOVED = {
    "lion_core._lazy": "lion_core._util.lazy",
    "lion_core._settings": "lion_core._util.checks",
    "lion_core._snapshot": "lion_porting.snapshot",
    "lion_core._porting": "lion_porting",
    "lion_conformance._porting": "lion_porting",
    "lion_jax._arguments": "lion_jax._engine.arguments",
    "lion_jax._transformation": "lion_jax._engine.transformation",
    "lion_tf._classes": "lion_tf",
}


class _Aliases:
    """Python's last resort in an import, so nothing is loaded until a pickle asks for it."""

    def find_spec(self, name: str, *_: Any) -> Any:
        for old in sorted(MOVED, reverse=True):
            if f"{name}.".startswith(f"{old}."):
                loader: Any = self
                new = MOVED[old] + name.removeprefix(old)
                return ModuleSpec(name, loader, loader_state=new, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, alias: Any) -> None:
        alias.__getattr__ = partial(getattr, import_module(alias.__spec__.loader_state))


sys.meta_path.append(_Aliases())
