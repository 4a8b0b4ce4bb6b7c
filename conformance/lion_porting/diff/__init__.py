"""Finding where two recorded runs diverge, and why. The command's help explains each verdict."""

from .compare import compare
from .report import Report

__all__ = ["Report", "compare"]
