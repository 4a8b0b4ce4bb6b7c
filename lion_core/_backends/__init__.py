"""The primitives in NumPy, in LLVM for the CPU, and in Triton."""
