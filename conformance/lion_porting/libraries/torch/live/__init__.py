"""Snapshots, traces and audits of torch optimizers."""

from .auditing import audit
from .recording import record
from .snapshots import restore, snapshot

__all__ = ["audit", "record", "restore", "snapshot"]
