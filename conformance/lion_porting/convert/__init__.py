"""From a trainer's own checkpoint to a snapshot, without the model and without running its code."""

from .conversion import convert, is_converted

__all__ = ["convert", "is_converted"]
