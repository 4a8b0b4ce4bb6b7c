"""Triton kernels as source text. Nothing here imports Triton."""

from .kernels import kernel_source, launch_options
from .scalars import scalar_source, upload_source
from .tasks import CHUNK, TILES, tables
from .text_ops import Source

__all__ = [
    "CHUNK",
    "TILES",
    "Source",
    "kernel_source",
    "launch_options",
    "scalar_source",
    "tables",
    "upload_source",
]
