"""Imports point one way: lion_conformance -> adapters -> lion_core."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ADAPTERS = {
    "lion_torch": {"torch", "triton"},
    "lion_tf": {"tensorflow", "keras"},
    "lion_jax": {"jax", "optax"},
}
FRAMEWORKS = set().union(*ADAPTERS.values())
REQUIRED = {"numpy", "ml_dtypes", "safetensors", "platformdirs"}
ALLOWED = {
    "lion_core": {"llvmlite"},
    **{adapter: {"lion_core", *framework} for adapter, framework in ADAPTERS.items()},
    "conformance/lion_conformance": {"lion_core", "matplotlib", *ADAPTERS, *FRAMEWORKS},
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("package", ALLOWED)
def test_a_package_imports_only_what_lies_below_it(package):
    allowed = ALLOWED[package] | REQUIRED | sys.stdlib_module_names
    found = {(path, name) for path in (ROOT / package).rglob("*.py") for name in imported(path)}
    assert found
    assert not {(path, name) for path, name in found if name not in allowed}


def test_the_spec_and_the_command_line_load_nothing_optional():
    script = "import sys, lion_core, lion_conformance._cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "lion_core" in loaded
    assert not set(loaded) & {*FRAMEWORKS, *ADAPTERS, "llvmlite", "matplotlib"}
