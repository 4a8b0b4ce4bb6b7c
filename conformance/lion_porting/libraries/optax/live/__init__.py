"""Snapshots and traces of optax states."""

from .auditing import audit
from .recording import record
from .snapshots import restore, snapshot

__all__ = ["audit", "record", "restore", "snapshot"]
