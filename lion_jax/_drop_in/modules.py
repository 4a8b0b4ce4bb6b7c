"""optax's modules under `lion_jax.optax`, with some of their factories replaced."""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any


def mirror(name: str, replaced: Mapping[str, Any]) -> ModuleType:
    """Fills the module `lion_jax.NAME`. Those below it become importable, as `os.path` is.

    Args:
        name: Such as "optax" or "optax.contrib".
        replaced: Our objects, by the import path of optax's.
    """
    stock = sys.modules[name]
    ours = sys.modules.setdefault(f"lion_jax.{name}", ModuleType(f"lion_jax.{name}", stock.__doc__))
    for key, value in vars(stock).items():
        path = f"{name}.{key}"
        if any(each.startswith(f"{path}.") for each in replaced):
            value = mirror(path, replaced)
        elif isinstance(value, ModuleType) and value.__name__ == path:
            sys.modules[f"lion_jax.{path}"] = value
        # With optax's `__path__`, its modules would be loaded twice.
        if not key.startswith("__") or key in ("__all__", "__version__", "__getattr__"):
            setattr(ours, key, replaced.get(path, value))
    return ours
