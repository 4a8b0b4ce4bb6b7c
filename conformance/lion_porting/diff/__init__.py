"""Finding where two recorded runs diverge, and why. docs/guides/diff.md explains each verdict."""

from .compare import compare
from .report import Report

__all__ = ["Report", "compare"]
