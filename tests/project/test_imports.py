"""Imports point one way: commands -> lion_porting -> harness -> adapters -> engines -> core.

Only the doors in each package's `__init__.py` lead back up, and they open at their first use.
"""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ADAPTERS = {
    "lion_torch": {"torch", "triton"},
    "lion_tf": {"tensorflow", "keras"},
    "lion_jax": {"jax", "optax"},
}
FRAMEWORKS = set().union(*ADAPTERS.values())
#: `convert` reads a library's checkpoint with what that library has installed.
READERS = {"h5py", "huggingface_hub", "tensorstore", "transformers"}
REQUIRED = {"numpy", "ml_dtypes", "safetensors", "platformdirs", "scipy"}
ALLOWED = {
    "lion_core": {"llvmlite"},
    "lion_engines": {"lion_core", "torch", "triton", "jax", "tensorflow"},
    **{adapter: {"lion_core", "lion_engines", *own} for adapter, own in ADAPTERS.items()},
    "lion_tf": {"lion_core", "lion_engines", "keras", "tensorflow", "jax", "torch"},
    "conformance/lion_conformance": {"lion_core", "lion_porting", *ADAPTERS, *FRAMEWORKS},
    "conformance/lion_porting": {
        *("lion_core", "lion_engines", "lion_conformance", "matplotlib"),
        *ADAPTERS,
        *FRAMEWORKS,
        *READERS,
    },
}
#: Each source file, by the name of its module.
FILES = {
    ".".join(path.relative_to((ROOT / package).parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for package in ALLOWED
    for path in (ROOT / package).rglob("*.py")
}


def imported(module):
    """The modules that it names, also in functions and for type checkers alone, but for doors."""
    has_doors = "." not in module
    return (x for x in named(module) if not (has_doors and x.startswith("lion_porting")))


def named(module):
    path = FILES[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{base}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else base for name in names)


def imports_of(package):
    found = {(m, name) for m in FILES if m.split(".")[0] == package for name in imported(m)}
    assert found
    return found


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_package_imports_only_what_lies_below_it(folder):
    package = Path(folder).name
    allowed = {package} | ALLOWED[folder] | REQUIRED | sys.stdlib_module_names
    assert not {(m, name) for m, name in imports_of(package) if name.split(".")[0] not in allowed}


@pytest.mark.parametrize("package", [*ADAPTERS, "lion_engines", "lion_conformance"])
def test_the_core_is_reached_through_its_interface(package):
    allowed = r"_frontend|_backend|_util\.\w+"
    allowed += {"lion_engines": r"|_backends\.(cpu|triton)"}.get(package, "")
    allowed += {"lion_conformance": r"|_files\.\w+"}.get(package, "")
    found = {name for _, name in imports_of(package) if name.startswith("lion_core._")}
    assert "lion_core._frontend" in found
    assert not {x for x in found if not re.fullmatch(rf"lion_core\.({allowed})", x)}


def test_the_harness_knows_nothing_of_porting():
    users = {m for m, name in imports_of("lion_conformance") if name.startswith("lion_porting")}
    assert all(module.startswith("lion_conformance._cli.") for module in users)


def test_no_import_goes_in_a_circle():
    graph = {module: FILES.keys() & imported(module) for module in FILES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)


def test_the_arithmetic_and_the_helpers_know_nothing_of_rules():
    for module, name in imports_of("lion_core"):
        if re.match(r"lion_core\._(ir|util)\b", module) and name.startswith("lion_core"):
            assert re.match(r"lion_core\._(ir|util)\b", name), module


@pytest.mark.parametrize(
    ("pattern", "owner"),
    [
        # In quotes it is a name in a saved file.
        (
            r'(?<!")\btorch\._(?!_|foreach_)|\._local_tensor|\._is_zerotensor',
            "lion_engines.torch.private",
        ),
        (
            r"tensorflow\.python|tf\.__internal__|\._call_flat",
            "lion_engines.tensorflow.private",
        ),
        (r"keras\.src", "lion_tf._keras.private"),
        (r"jax\._src|optax\._src", None),
    ],
)
def test_the_private_hooks_of_a_framework_are_in_one_file(pattern, owner):
    users = {
        module for module, path in FILES.items() if re.search(pattern, path.read_text("utf-8"))
    }
    assert users <= {owner}


def loaded_by(*modules):
    script = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert loaded >= set(modules)
    return loaded


def test_the_spec_the_commands_and_the_codecs_load_nothing_optional():
    codecs = [x for x in FILES if x.startswith("lion_porting.libraries") and ".live" not in x]
    loaded = loaded_by("lion_core", "lion_conformance._cli", *codecs)
    assert not loaded & {*FRAMEWORKS, *ADAPTERS, *READERS, "llvmlite", "matplotlib"}


def test_training_loads_no_porting():
    assert "lion_porting" not in loaded_by("lion_conformance", *ADAPTERS, "lion_jax.optax")
