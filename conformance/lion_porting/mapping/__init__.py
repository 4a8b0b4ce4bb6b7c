"""Working out which of one model's weights are which of another's, and how each is laid out."""

from .known import Known
from .links import Link, Matching
from .matching import match

__all__ = ["Known", "Link", "Matching", "match"]
