"""Our own backends: their execution modes, and the processes that run them."""

from .table import BACKENDS, DEVICES, MODES, Mode

__all__ = ["BACKENDS", "DEVICES", "MODES", "Mode"]
