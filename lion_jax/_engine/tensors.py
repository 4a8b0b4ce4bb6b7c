"""The tensors in a tree of parameters, each with the rule that applies to it."""

from collections.abc import Container
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lion_core import Rule
from lion_core._compile.dense import tensor_rules
from lion_core._compile.program import Program
from lion_core._compile.tracing import program_for
from lion_core._ir.dtypes import COMPLEX, SUPPORTED, check_parameter
from lion_core._util.checks import flag

from . import trees
from .trees import Keys


class Tensor(NamedTuple):
    """All that is known of a parameter without its values."""

    keys: Keys
    path: str
    shape: tuple[int, ...]
    dtype: str
    rule: Rule

    @property
    def program(self) -> Program:
        return program_for(self.rule, self.dtype)


def describe(rule: Rule, params: Any, among: Container[Keys] | None = None) -> list[Tensor]:
    """The checked parameters of a tree, or those `among` some keys. They may be abstract."""
    tensors, paths = [], trees.paths(params)
    for keys, leaf in trees.leaves(params).items():
        if not trees.is_hole(leaf) and (among is None or keys in among):
            check_parameter(paths[keys], dtype_of(leaf))
            tensors.append(Tensor(keys, paths[keys], np.shape(leaf), dtype_of(leaf), rule))
    return tensors


def exclude(rule: Rule, tensors: list[Tensor], mask: Any, params: Any) -> list[Tensor]:
    """The tensors, without weight decay where `no_decay` or optax's `mask` says so."""
    rules = tensor_rules(rule, [t.path or None for t in tensors], [len(t.shape) for t in tensors])
    if mask is not None and tensors:
        decays = _decays(mask, params, tensors)
        undecayed = {own: own._with(weight_decay=0.0) for own in set(rules)}
        rules = [own if keep else undecayed[own] for own, keep in zip(rules, decays, strict=True)]
    return [tensor._replace(rule=own) for tensor, own in zip(tensors, rules, strict=True)]


def dtype_of(leaf: Any) -> str:
    """The dtype that JAX gives a leaf, or the type of one that is no array."""
    if isinstance(leaf, int | float | complex):
        return jnp.result_type(leaf).name
    if hasattr(leaf, "dtype") and hasattr(leaf, "shape"):
        return str(jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True))
    return type(leaf).__name__


def is_inexact_array(leaf: Any) -> bool:
    """Whether a leaf is an array that a rule can update."""
    return isinstance(leaf, jax.Array | np.ndarray) and dtype_of(leaf) in SUPPORTED


def as_reals(array: Any) -> jax.Array:
    """The array itself, or a complex one with its two parts along a new last axis."""
    array = jnp.asarray(array)
    return jnp.stack([array.real, array.imag], -1) if array.dtype.name in COMPLEX else array


def from_reals(array: jax.Array, dtype: str) -> jax.Array:
    """The inverse of `as_reals`, for a parameter of that dtype."""
    return jax.lax.complex(array[..., 0], array[..., 1]) if dtype in COMPLEX else array


def _decays(mask: Any, params: Any, tensors: list[Tensor]) -> list[bool]:
    # A mask in the shape of an equinox model can be called too, but its leaves cannot.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(params)
    found = trees.matching(trees.leaves(params), mask, "mask", prefix=True)
    return [flag(f"the mask of {t.path!r}", _known(found[t.keys])) for t in tensors]


def _known(leaf: Any) -> Any:
    concrete = isinstance(leaf, jax.Array | np.ndarray) and not isinstance(leaf, jax.core.Tracer)
    return np.asarray(leaf)[()] if concrete else leaf
