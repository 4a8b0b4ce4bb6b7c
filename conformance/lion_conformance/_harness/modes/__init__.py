"""Our own backends: the ways in which each can run a rule, and the processes that run them."""

from .table import BACKENDS, DEVICES, WAYS, Way

__all__ = ["BACKENDS", "DEVICES", "WAYS", "Way"]
