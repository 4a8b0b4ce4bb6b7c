"""Every stock optimizer that a dialect names, so that a new rule is tested with no edit."""

import pkgutil
from typing import NamedTuple

from lion_conformance._common.targets.spelling import LIBRARIES
from tests.support import timm_optim
from tests.support.rules import SHAPELESS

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
    for kind in SHAPELESS.values()
    for like, dialect in kind.dialects.items()
    if dialect.optimizer
]
