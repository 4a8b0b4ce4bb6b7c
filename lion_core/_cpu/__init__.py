"""The fused CPU kernel: a pass of a program, compiled by Numba and run over raw memory."""
