"""The generator of the golden vectors. Run `python -m conformance.generate` in the repository."""
