"""Inputs for an optimizer, and golden vectors: inputs with their right results."""

from .vector import (
    FOLDER,
    SUFFIX,
    Vector,
    load,
    read,
    reference_values,
    save,
    shipped,
)

__all__ = [
    "FOLDER",
    "SUFFIX",
    "Vector",
    "load",
    "read",
    "reference_values",
    "save",
    "shipped",
]
