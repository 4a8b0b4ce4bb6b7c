"""Executing one pass: in plain operations, fused on a CPU, or with Triton."""
