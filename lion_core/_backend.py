"""All of the core that an adapter may import."""

from . import _rules as rules
from ._clip import Clip
from ._no_decay import NoDecay
from ._schedule import Schedule
from ._util.checks import DEFAULT

__all__ = ["DEFAULT", "Clip", "NoDecay", "Schedule", "rules"]
