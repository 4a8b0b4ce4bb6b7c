"""Every stock optimizer that a dialect names, so that a new rule is tested with no edit."""

import pkgutil
from typing import NamedTuple

from lion_conformance._common.targets.spelling import LIBRARIES
from lion_core._define.registry import BUILT_IN
from tests.support import timm_optim

TIMM = {"Lion": "lion", "Lamb": "lamb", "RMSpropTF": "rmsprop_tf"}


class Stock(NamedTuple):
    kind: type
    like: str

    def __str__(self):
        return self.kind.dialects[self.like].optimizer

    @property
    def framework(self):
        return next(name for name, libraries in LIBRARIES.items() if self.like in libraries)

    def load(self):
        if self.like != "timm":
            return pkgutil.resolve_name(str(self))
        name = str(self).rpartition(".")[2]
        return getattr(timm_optim.load(TIMM.get(name, name.lower())), name)


ALL = [
    Stock(kind, like)
    for kind in BUILT_IN.values()
    for like, dialect in kind.dialects.items()
    if dialect.optimizer
]
