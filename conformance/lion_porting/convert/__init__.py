"""From a trainer's own checkpoint to a snapshot, without the model and without running its code."""

from .conversion import convert

__all__ = ["convert"]
