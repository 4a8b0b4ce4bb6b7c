"""Executing a schedule: in plain operations, fused on a CPU, or with Triton."""
