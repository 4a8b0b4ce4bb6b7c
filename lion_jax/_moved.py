"""Modules that released pickles name, and that have moved since."""

import sys

from ._engine import arguments, transformation

sys.modules["lion_jax._arguments"] = arguments
sys.modules["lion_jax._transformation"] = transformation
