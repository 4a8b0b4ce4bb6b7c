"""Check this machine's accelerator, and write one report. It installs and downloads nothing.

The report holds versions, the device, verdicts and times, and no path or name of a host or user.
It is written anew as results come in, so it is there even if the command is killed.
Exit codes: 0 all that ran agrees, 1 something differs, 2 no accelerator, or an incomplete run.

Beside torch, JAX with optax, or TensorFlow, it needs only NumPy, ml_dtypes and safetensors. It runs
torch's core vectors, then real CUDA graphs and large tensors, then timings against torch's fused
optimizers, and then the other frameworks. Without a clone, `lion-suite check --device cuda` runs
the vectors.
"""
