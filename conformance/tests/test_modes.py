"""The execution modes: that they run where they say, and how processes share the vectors."""

from unittest.mock import Mock

import pytest

from lion_conformance._harness.modes import MODES, workers
from lion_conformance._harness.vectors import load

VECTOR = load("lion-zeros")


def test_processes_share_the_vectors_and_begin_none_too_late():
    vectors = [load(f"{rule}-zeros") for rule in ("sgd", "lion", "adam", "lamb")]
    arguments = [MODES["numpy/reference"]], vectors, "cpu", True, 60, Mock()
    (result,) = workers.run(*arguments, processes=2)
    assert [(x.vector, x.status) for x in result.outcomes] == [
        (x.name, "identical") for x in vectors
    ]
    (result,) = workers.run(*arguments, seconds=0)
    assert [(x.status, x.detail) for x in result.outcomes] == [("not run", workers.OUT_OF_TIME)] * 4


def test_float64_is_not_run_on_mps():
    outcome = MODES["torch/foreach"].run(load("lion-float64"), "mps")
    assert (outcome.status, outcome.detail) == ("not run", "mps has no float64")


@pytest.mark.parametrize("label", ["torch/foreach", "tensorflow/eager", "tensorflow/functional"])
def test_right_values_on_another_device_are_an_error(label, monkeypatch):
    """As when TensorFlow places a tensor on the CPU for want of a kernel."""
    driver = MODES[label].backend.load()
    start = driver.start

    def elsewhere(*arguments, device, **options):
        started = start(*arguments, device="cpu", **options)
        check = started.check_placement

        def as_if_asked_for_it():
            started._device = device
            check()

        started.check_placement = as_if_asked_for_it
        return started

    monkeypatch.setattr(driver, "start", elsewhere)
    assert MODES[label].run(VECTOR).status == "identical"
    outcome = MODES[label].run(VECTOR, "cuda")
    assert outcome.status == "error"
    assert "the parameters are on cpu, not on" in outcome.detail.lower()


def test_right_values_from_plain_operations_do_not_pass_for_the_kernel(monkeypatch):
    from lion_torch._engine.modes import Choice

    monkeypatch.setattr(Choice, "mode", lambda *_: "foreach")
    outcome = MODES["torch/fused"].run(VECTOR)
    assert outcome.status == "error"
    assert "plain operations ran instead" in outcome.detail
