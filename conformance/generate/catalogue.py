"""All the vectors, and which of them form the core set."""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from lion_conformance._harness import vectors as _vectors
from lion_conformance._harness.vectors import Vector
from lion_core._define.registry import BUILT_IN

from . import cases, fine_print, matrices, recipes, standard

# Compiling takes most of a check's time, once for each formula and shape. So the core set has every
# rule on one formula, the hardest inputs on the two ends of the range (Lion has a sign, and Lamb
# has norms), and each further feature once.
CORE = (
    "*-near-ties",
    "*-non-finite",
    "lion-sign-changes",
    "lion-changing-lr",
    "lion-zeros",
    "lion-subnormals",
    "lion-odd-shapes",
    "lion-digits",
    "lion-bfloat16",
    "lion-complex64",
    "lion-int8-edges",
    "lion-caution",
    "lion-case-least-product",
    "lamb-zeros",
    "lamb-subnormals",
    "lamb-empty-tensor",
    "adam-float16",
    "adamw-bfloat16-stochastic",
    "adam-float64",
    "sgd-like-keras",
    "adamw-whole-recipe",
)


def vectors() -> Iterator[Vector]:
    made = [vector for kind in BUILT_IN.values() for vector in standard.vectors(kind)]
    for vector in (
        *made,
        *recipes.vectors(),
        *fine_print.vectors(),
        *cases.vectors(),
        *matrices.vectors(),
    ):
        yield replace(vector, core=any(fnmatchcase(vector.name, name) for name in CORE))


def write(folder: Path) -> list[Path]:
    made: dict[Path, Vector] = {}
    for vector in vectors():
        if made.setdefault(folder / f"{vector.name}{_vectors.SUFFIX}", vector) is not vector:
            raise ValueError(f"two vectors are named {vector.name}")
    folder.mkdir(parents=True, exist_ok=True)
    if folder == _vectors.FOLDER:
        for stale in set(folder.glob(f"*{_vectors.SUFFIX}")) - set(made):
            stale.unlink()
    for vector in made.values():
        _vectors.save(vector, folder)
    return list(made)
