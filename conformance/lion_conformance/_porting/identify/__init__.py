"""Finding the rule that a black box follows."""

from .identification import Identification, examine, identify

__all__ = ["Identification", "examine", "identify"]
