"""The fused CPU kernel: the loops of a schedule, compiled by LLVM and run over raw memory."""
