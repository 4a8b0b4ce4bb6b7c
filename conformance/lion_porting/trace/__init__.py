"""Traces: a folder with a run's weights, gradients and lr, one file a step.

docs/reference/formats.md describes the files.
The code in `libraries` only reads a framework's state, and hands what it found to a `Recording`.
"""

from .files import Entry, Start, Step
from .reading import Loaded, Trace
from .recording import Observed, Recording, as_stock

__all__ = ["Entry", "Loaded", "Observed", "Recording", "Start", "Step", "Trace", "as_stock"]
