"""Other libraries' schedules as ours. None of the libraries is imported.

Each reader returns an lr and the `Schedule` that multiplies it, or raises a ValueError that names
what has no equal. torch's and transformers' cosines climb back after their end, and ours stay.
"""

from .deepspeed import from_deepspeed
from .keras import from_keras
from .optax import from_optax
from .torch import from_torch
from .transformers import from_lambda, from_trainer, from_transformers

__all__ = [
    "from_deepspeed",
    "from_keras",
    "from_lambda",
    "from_optax",
    "from_torch",
    "from_trainer",
    "from_transformers",
]
