import pytest

from lion_conformance._harness.check import situations
from lion_conformance._harness.vectors import streams


@pytest.fixture
def small_large_tensor(monkeypatch):
    """For tests of a formula: a million elements are most of an `assert_conforms`'s time."""
    stream = streams.random("large tensor", steps=2, shapes={"weight": (33, 65), "bias": (7,)})
    monkeypatch.setattr(situations, "_large", lambda: stream)
