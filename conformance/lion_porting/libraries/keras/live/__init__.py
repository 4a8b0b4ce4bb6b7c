"""Snapshots and traces of Keras optimizers."""

from .auditing import AuditCallback
from .recording import record
from .snapshots import restore, snapshot

__all__ = ["AuditCallback", "record", "restore", "snapshot"]
