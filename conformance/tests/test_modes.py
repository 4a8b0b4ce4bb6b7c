"""The execution modes: that they run where they say, and how processes share the vectors."""

from functools import partial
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
    from lion_engines.torch.modes import Choice

    monkeypatch.setattr(Choice, "mode", lambda *_: "foreach")
    outcome = MODES["torch/fused"].run(VECTOR)
    assert outcome.status == "error"
    assert "plain operations ran instead" in outcome.detail


DROP_INS = ["torch/drop-in", "tensorflow/drop-in", "jax/drop-in"]


@pytest.mark.parametrize("label", DROP_INS)
def test_a_drop_in_that_ignores_a_setting_differs(label, monkeypatch):
    vector, driver = load("adamw-near-ties"), MODES[label].backend.load()
    start = driver.start_drop_in

    def undecayed(build, *arguments, **options):
        return start(partial(build, weight_decay=0.0), *arguments, **options)

    assert MODES[label].run(vector).status == "identical"
    monkeypatch.setattr(driver, "start_drop_in", undecayed)
    assert MODES[label].run(vector).status == "differs"


@pytest.mark.parametrize(
    ("label", "unsupported", "said"),
    [
        ("torch/drop-in", {"differentiable": True}, "takes this optimizer's steps"),
        ("jax/drop-in", {"mu_dtype": "int8"}, "optax's own code runs"),
    ],
)
def test_stocks_own_step_does_not_pass_for_a_drop_in(label, unsupported, said, monkeypatch):
    driver = MODES[label].backend.load()
    start = driver.start_drop_in
    monkeypatch.setattr(
        driver,
        "start_drop_in",
        lambda build, *x, **k: start(partial(build, **unsupported), *x, **k),
    )
    outcome = MODES[label].run(load("adamw-zeros"))
    assert outcome.status == "error"
    assert said in outcome.detail


def test_an_optimizer_that_a_library_lacks_is_not_run():
    outcome = MODES["torch/drop-in"].run(VECTOR)
    assert (outcome.status, outcome.detail) == ("not run", "lion_torch.optim has no Lion")


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_the_keras_drop_in_starts_a_slot_as_the_rule_does(dtype):
    assert MODES["tensorflow/drop-in"].run(load(f"adagrad-{dtype}")).status == "identical"


def test_a_stack_of_matrices_stays_one_with_its_outputs_last():
    assert MODES["jax/jit"].run(load("muon-inferred-axes")).status == "identical"


def test_the_optax_drop_in_takes_no_setting_that_its_state_has_no_room_for():
    import lion_jax.optax

    assert MODES["jax/drop-in"].run(load("prodigy-case-growth-rate")).status == "identical"
    with pytest.raises(TypeError, match="growth_rate"):
        lion_jax.optax.contrib.prodigy(growth_rate=1.25)
