"""The fused CPU kernel: a pass of a program, compiled by LLVM and run over raw memory."""
