"""A setting's name in each library, and back."""

import pytest

from lion_core import Adam
from lion_core import extend as ex
from lion_core._define.spelling import to_arguments, to_settings


class AnyBetas(ex.Rule, name="tests.spelling.AnyBetas"):
    lr: float = 0.1
    betas: tuple[float, ...] = (0.9, 0.99)

    def update(self, param, grad, slots):
        return -self.lr * self.betas[-1] * grad


class MaybeBetas(ex.Rule, name="tests.spelling.MaybeBetas"):
    lr: float = 0.1
    betas: tuple[float, float] | None = (0.9, 0.99)

    def update(self, param, grad, slots):
        return -self.lr * grad


@pytest.mark.parametrize(
    ("kind", "betas", "arguments"),
    [
        (Adam, (0.5, 0.25), {"beta_1": 0.5, "beta_2": 0.25}),
        (AnyBetas, (0.5, 0.25, 0.125), {"betas": (0.5, 0.25, 0.125)}),
        (MaybeBetas, None, {"betas": None}),
    ],
)
def test_betas_take_two_arguments_only_if_they_are_always_a_pair(kind, betas, arguments):
    assert to_arguments(kind, "keras", {"betas": betas}) == arguments
    assert to_arguments(kind, "keras", to_settings(kind, "keras", arguments)) == arguments
