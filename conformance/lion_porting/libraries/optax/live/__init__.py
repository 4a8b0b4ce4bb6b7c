"""Snapshots and traces of optax states."""

from .recording import record
from .snapshots import restore, snapshot

__all__ = ["record", "restore", "snapshot"]
