"""timm's optimizers without the rest of timm, which needs a torchvision that fits the torch."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType


def load(module):
    """A module of `timm.optim`, such as "lion", "lamb" or "rmsprop_tf"."""
    if "_timm_optim" not in sys.modules:
        package = ModuleType("_timm_optim")
        package.__path__ = [str(Path(importlib.util.find_spec("timm").origin).parent / "optim")]
        sys.modules["_timm_optim"] = package
    return importlib.import_module(f"_timm_optim.{module}")
