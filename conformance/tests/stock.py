"""Every stock optimizer that a dialect names, so that a new rule is tested with no edit."""

from typing import NamedTuple

from lion_conformance._common.targets.spelling import LIBRARIES
from tests.support import timm_optim
from tests.support.rules import SHAPELESS


class Stock(NamedTuple):
    kind: type
    like: str

    def __str__(self):
        return self.kind.dialects[self.like].optimizer

    @property
    def framework(self):
        return next(name for name, libraries in LIBRARIES.items() if self.like in libraries)

    def load(self):
        return timm_optim.resolve_name(str(self))


ALL = [
    Stock(kind, like)
    for kind in SHAPELESS.values()
    for like, dialect in kind.dialects.items()
    if dialect.optimizer
]
