"""Inputs and results in the shapes that a rule accepts, and in the layout that a framework has."""

from dataclasses import replace

import numpy as np

from lion_core import Muon, Rule
from lion_core._backend import Program
from lion_core._frontend import Form, asked_of, program_for, reads_shapes

from .streams import Stream
from .vector import Vector


def accepts(rule: Rule, name: str, shape: tuple[int, ...]) -> bool:
    try:
        _program(rule, name, Form(shape))
    except ValueError:
        return False
    return True


def suited(rule: Rule, stream: Stream) -> Stream:
    """Each tensor that the rule refuses, as Muon does a vector, becomes a matrix of one column."""
    params, grads = dict(stream.params), dict(stream.grads)
    for name, param in stream.params.items() if reads_shapes(rule) else ():
        if not accepts(rule, name, param.shape):
            params[name] = param.reshape(param.size, 1)
            grads[name] = grads[name].reshape(len(grads[name]), param.size, 1)
    return replace(stream, params=params, grads=grads)


def with_outputs_last(vector: Vector) -> Vector:
    """A vector holds a kernel's outputs first. Those tensors change for which that matters."""
    rule, stream = vector.rule, vector.stream
    moved = {
        name: _outputs(rule, name, x.shape)
        for name, x in (stream.params.items() if reads_shapes(rule) else ())
        if _program(rule, name, Form(x.shape, 0)) is not _program(rule, name, Form(x.shape, -1))
    }
    if not moved:
        return vector

    def turned(name: str, array: np.ndarray, first: int = 0) -> np.ndarray:
        if name not in moved or array.shape[first:] != stream.params[name].shape:
            return array
        return np.ascontiguousarray(np.moveaxis(array, first + moved[name], -1))

    params = {name: turned(name, x) for name, x in stream.params.items()}
    grads = {name: turned(name, rows, 1) for name, rows in stream.grads.items()}
    expected = {
        step: {place: turned(place[1], x) for place, x in values.items()}
        for step, values in vector.expected.items()
    }
    other = replace(stream, params=params, grads=grads)
    return replace(vector, stream=other, expected=expected)


def _outputs(rule: Rule, name: str, shape: tuple[int, ...]) -> int:
    """Their axis. In a stack of matrices, it follows the one that counts them."""
    own = rule._for_tensor(name, len(shape))._alone()
    return asked_of(Form(shape), own._matrix)[0][0] if isinstance(own, Muon) else 0


def _program(rule: Rule, name: str, form: Form) -> Program:
    return program_for(rule._for_tensor(name, len(form.shape)), "float32", None, form)
