"""Finding the rule behind an optimizer's observed runs, for `identify` and `diff`."""

from .fitting import Fit, explains, fit
from .sample import STEPS, Run, Step

__all__ = ["STEPS", "Fit", "Run", "Step", "explains", "fit"]
