"""This folder's tests on Keras's other backends, in processes that cannot import TensorFlow."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

WITHOUT_TENSORFLOW = """
import sys
sys.modules["tensorflow"] = None
import pytest
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_on(backend, marks):
    here = Path(__file__)
    options = [here.parent, f"--ignore={here}", "-q", "-m", marks]
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_TENSORFLOW, *options],
        env=os.environ | {"KERAS_BACKEND": backend, "JAX_NUM_CPU_DEVICES": "2"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
