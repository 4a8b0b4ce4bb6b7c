"""Finding where two recorded runs part, and why. docs/diff.md explains each verdict."""

from .compare import compare
from .report import Finding, Report

__all__ = ["Finding", "Report", "compare"]
