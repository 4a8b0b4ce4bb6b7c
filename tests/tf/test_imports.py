"""What importing lion_tf needs, what it brings in, and what a process keeps."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_a_missing_tensorflow_names_the_extra():
    result = python("import sys; sys.modules['tensorflow'] = None; import lion_tf")
    assert "unless KERAS_BACKEND is jax or torch, needs tensorflow, which is not" in result.stderr
    assert 'pip install ".[tensorflow]"' in result.stderr


ON_ANOTHER_BACKEND = """
import sys
import keras, tensorflow as tf

before = {name.partition(".")[0] for name in sys.modules}
import lion_core, lion_tf

added = {name.partition(".")[0] for name in sys.modules} - before
print(sorted(added - sys.stdlib_module_names))

def step():
    optimizer = lion_tf.functional(lion_core.Adam(lr=0.5, betas=(0.5, 0.75), eps=0))
    return optimizer.next(optimizer.initialize(tf.ones(())), tf.ones(()), 1.0)[1]

# Each function is traced once for the whole process, and its first graph must not stick.
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    print(session.run(step()))
print(float(step()))
lion_tf.Lion()
"""


@pytest.mark.skipif(not find_spec("jax"), reason="Keras's NumPy backend imports JAX")
def test_it_adds_no_framework_and_names_the_keras_backend_that_it_needs():
    result = python(ON_ANOTHER_BACKEND, KERAS_BACKEND="numpy")
    added = "['lion_core', 'lion_engines', 'lion_tf']"
    assert result.stdout.splitlines() == [added, "0.5", "0.5"], result.stderr
    assert "do not run on Keras's numpy backend" in result.stderr
