"""Where to look for a hyperparameter. That follows from its setting's check and default."""

from functools import cache
from typing import NamedTuple

import numpy as np

from lion_core._define.settings import Setting
from lion_core._frontend import hyperparameters
from lion_core._util import checks

_RATES = [0, 0.01, 0.2, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999, 0.9999]
_SIZES = [0, *10.0 ** np.array([-21, -18, -15, -12, -10, -8, -6.5, -5, -4, -3, -2, -1, 0, 1.5])]


class Scale(NamedTuple):
    """One hyperparameter's range. The lr and a clip's limit have none of their own.

    Attributes:
        grid: The values to try first, in ascending order. It starts at 0 if that is allowed.
        rate: It lies between 0 and 1, and is searched by its logit in place of its logarithm.
        small: It may have any order of magnitude, and does nothing at the low end.
    """

    grid: np.ndarray
    rate: bool = False
    small: bool = False


@cache
def scale(setting: str, about: Setting) -> Scale:
    default, check = about.default, about.check
    while isinstance(check, checks.Several | checks.Optional):
        check = check.each if isinstance(check, checks.Several) else check.given
    if check in (checks.fraction, checks.decay_rate):
        return Scale(np.array(_RATES), rate=True)
    usual = max(hyperparameters(setting, default).values(), default=0)
    if setting == "clip_eps":  # A larger one would stand in for the limit.
        grid = np.array([0, 1e-9, 1e-6, 1e-3])
    elif usual >= 1:  # Such as a threshold.
        grid = usual * np.linspace(0, 2, 11)
    else:  # A plain float may be a rate too.
        grid = np.unique(_SIZES + (_RATES if check is checks.finite else []))
    return Scale(grid[check is checks.positive :], small=usual < 0.1)
