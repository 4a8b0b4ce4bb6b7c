"""Snapshots and traces of torch optimizers."""

from .recording import record
from .snapshots import restore, snapshot

__all__ = ["record", "restore", "snapshot"]
