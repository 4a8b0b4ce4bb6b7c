"""Without any one of TensorFlow's private hooks, the values stay the same."""

import re
from functools import partial
from pathlib import Path

import pytest

import lion_tf
from lion_engines.tensorflow import private
from lion_porting.trace import Trace
from lion_tf import _tf_private

from .runs import assert_follows, assert_same, reference, small_model, stream
from .test_saving import built, by_checkpoint, state_of
from .test_training import LION, PARAMS, fit


@pytest.fixture
def remove(monkeypatch):
    """TensorFlow needs its hooks itself, so they go only from our sight."""

    def remove(gone):
        if gone in vars(_tf_private.GuardedOptimizer):  # As if TensorFlow no longer called it.
            monkeypatch.delattr(_tf_private.GuardedOptimizer, gone)
        hook = private.hook
        monkeypatch.setattr(
            private, "hook", lambda x, name: None if name == gone else hook(x, name)
        )

    return remove


def test_one_file_names_the_private_api():
    pattern = re.compile(r"__internal__|_call_flat|_deferred_|_lookup_|_trackable_")
    files = Path(lion_tf.__file__).parent.rglob("*.py")
    assert [x.name for x in files if pattern.search(x.read_text())] == ["_tf_private.py"]


@pytest.mark.parametrize(
    ("hook", "mode"),
    [
        ("_call_flat", "eager"),
        ("_call_flat", "graph"),
        ("capture_call_time_value", "graph"),
        ("in_save_context", "graph"),
        ("xla_call_module", "eager"),
        ("get_enclosing_xla_context", "xla"),
        ("__internal__", "functional"),
    ],
)
def test_steps(remove, hook, mode):
    remove(hook)
    assert_follows(LION, PARAMS, stream(PARAMS, 2), mode)


def test_record_under_xla(remove, tmp_path):
    remove("get_enclosing_xla_context")
    optimizer, gradients = lion_tf.from_rule(LION), stream(PARAMS, 2)
    record = partial(lion_tf.record, optimizer, tmp_path)
    actual = fit(optimizer, gradients, prepare=record, jit_compile=True)
    assert_same(actual, reference(LION, PARAMS, gradients))
    assert [loaded.step.number for loaded in Trace(tmp_path)] == [1, 2]


@pytest.mark.parametrize(
    "hook",
    [
        "_deferred_dependencies",
        "_handle_deferred_dependencies",
        "all_python_objects",
        "_lookup_dependency",
        "_trackable_children",
    ],
)
def test_a_checkpoint_loads_if_it_fits_and_is_refused_otherwise(remove, hook, tmp_path):
    remove(hook)
    source, target = built(lion_tf.Adam(), 1), built(lion_tf.Adam(), 2)
    before = state_of(target.optimizer)
    with pytest.raises(ValueError, match="has max_exp_avg_sq"):
        by_checkpoint(built(lion_tf.Adam(amsgrad=True), 3), target, tmp_path)
    assert state_of(target.optimizer) == before
    by_checkpoint(source, target, tmp_path)
    assert state_of(target.optimizer) == state_of(source.optimizer)

    late = small_model(lion_tf.Adam())
    by_checkpoint(source, late, tmp_path)
    late.optimizer.build(late.trainable_variables)
    assert state_of(late.optimizer) == state_of(source.optimizer)
