"""`record`, for any Keras optimizer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np

from lion_core import Rule
from lion_core._files.container import StrPath
from lion_porting.trace import Observed, Recording
from lion_porting.trace.sketches import Tape
from lion_tf._backends import BACKEND, check_backend
from lion_tf._backends.base import UnsupportedError
from lion_tf._keras import averages
from lion_tf._keras.variables import describe, dtype_of, is_variable

from .. import codec
from . import stock
from .forward import Watcher, sketch
from .model import Model, trained_variables, variable_rules


def record(
    optimizer: keras.optimizers.Optimizer,
    folder: StrPath,
    model: Model | None = None,
    *,
    start: int = 1,
    stop: int | None = None,
    last: int | None = None,
    overwrite: bool = False,
) -> Recording:
    """Write the weights, gradients and lr of each coming step to a trace, for `lion-suite diff`.

    Call it before a `tf.function` of your own traces the step. That function then hands each step
    to Python until it is traced again. XLA cannot call Python, so there it works only in `fit`,
    with `steps_per_execution=1`, and keeps a second copy of the weights and slots.

    Args:
        optimizer: Any Keras optimizer. For ours and the stock ones, the trace also holds the rule.
        folder: It is made if need be.
        model: A model, or variables in a list or by name. Of a model, the trace also holds
            sketches of the forward pass. `fit` under XLA needs the model.
        start: The first step to keep. A run's first update is step 1.
        stop: The last step to keep.
        last: Keep only this many of the latest steps.
        overwrite: Replace a trace that the folder holds. Otherwise that is a FileExistsError.

    Returns:
        The recording, which `close()` or a `with` block ends early. That also removes its hooks.
    """
    optimizer = stock.unwrapped(optimizer)
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(f"optimizer must be a Keras optimizer, got {type(optimizer).__name__}")
    check_backend()
    if BACKEND.replicas(optimizer) > 1:
        raise ValueError("record cannot follow several replicas: record a run on one device")
    if model is not None and getattr(model, "built", True):
        trained_variables(optimizer, model)
    kind = f"{type(optimizer).__module__.split('.')[0]}.{type(optimizer).__name__}"
    recording = Recording(
        folder, "keras", kind, start=start, stop=stop, last=last, overwrite=overwrite
    )
    hook = _Hook(recording, optimizer, model)
    # By here gradients are unscaled, and constraints are still to come.
    _patch(recording, optimizer, "_backend_apply_gradients", hook.apply)
    recording._sketcher, recording._send = sketch, hook.send
    if isinstance(model, keras.Model):
        for owner, name, wrapper in Watcher(model, hook.send).wrappers():
            _patch(recording, owner, name, wrapper)
        model.train_function = None
        # This runs last. It makes a new function, as a `fit` may be under way.
        recording._on_close(lambda: model.train_function and model.make_train_function(force=True))
        _patch(recording, model, "make_train_function", hook.make_train_function)
    return recording


def _patch(recording: Recording, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a method until the recording closes. A wrapper that came later is left in place."""
    earlier = {name: vars(owner)[name]} if name in vars(owner) else {}
    patch = vars(owner)[name] = partial(wrapper, getattr(owner, name))

    def undo() -> None:
        if vars(owner).get(name) is patch:
            del vars(owner)[name]
            vars(owner).update(earlier)

    recording._on_close(undo)


class _Tensor(NamedTuple):
    """All that is fixed when a step is traced."""

    variable: Any
    rule: Rule | None
    slots: dict[str, Any]


class _Hook:
    """A graph hands each step to Python. XLA cannot, so there it leaves the step in variables."""

    def __init__(self, recording: Recording, optimizer: Any, model: Any) -> None:
        self._recording, self._optimizer, self._model = recording, optimizer, model
        self._in_fit = False
        self._left: tuple[dict[str, _Tensor], Any] | None = None
        self._tapes: dict[str, tuple[Callable[..., Any], list[Any]]] = {}  # Left likewise.

    def send(self, tape: Tape) -> None:
        flat, joined = tape.split()
        if not flat or self._recording._closed:
            return
        if self._can_call_python():
            BACKEND.call_python(lambda *x: self._recording._saw(joined(*x)), flat)
        elif self._in_fit:
            if (role := tape.points[0].role) not in self._tapes:
                with BACKEND.once():
                    self._tapes[role] = joined, [_holder(value) for value in flat]
            for held, value in zip(self._tapes[role][1], flat, strict=False):
                held.assign(value)

    def _can_call_python(self) -> bool:
        return BACKEND.can_call_python(if_unknown=not (self._in_fit and self._model.jit_compile))

    @BACKEND.untranslated
    def apply(self, original: Callable[..., None], grads: list[Any], variables: list[Any]) -> None:
        if self._recording._closed:
            return original(grads, variables)
        with BACKEND.once():
            tensors = self._tensors()
        values = self._inputs(tensors, grads, variables)
        original(grads, variables)
        values |= self._outputs(tensors)

        def write(*flat: Any) -> None:
            self._write(tensors, keras.tree.pack_sequence_as(values, list(flat)))

        if self._can_call_python():
            BACKEND.call_python(write, keras.tree.flatten(values))
        else:
            self._leave(tensors, values)
        return None

    def make_train_function(self, original: Callable[..., Any], force: bool = False) -> None:
        earlier = self._model.train_function
        original(force=force)
        if self._model.train_function is not earlier:
            self._model.train_function = partial(self._train, self._model.train_function)

    def _train(self, function: Callable[..., Any], *args: Any) -> Any:
        self._in_fit = True
        try:
            logs = function(*args)
        finally:
            self._in_fit = False
        for joined, held in self._tapes.values():
            self._recording._saw(joined(*map(BACKEND.known, held)))
        if self._left is not None and self._left[1]["due"].numpy():
            tensors, held = self._left
            self._write(tensors, keras.tree.map_structure(BACKEND.known, held))
            held["due"].assign(False)
        return logs

    def _leave(self, tensors: dict[str, _Tensor], values: dict[str, Any]) -> None:
        if not self._in_fit or self._model.steps_per_execution != 1:
            raise ValueError(
                "XLA cannot call Python, so record follows it only in the fit of the model that it "
                "was given, with steps_per_execution=1. Otherwise use jit_compile=False"
            )
        if self._left is None:
            with BACKEND.once():
                self._left = tensors, keras.tree.map_structure(_holder, values)
        keras.tree.map_structure(lambda held, value: held.assign(value), self._left[1], values)

    def _tensors(self) -> dict[str, _Tensor]:
        optimizer = self._optimizer
        model = list(optimizer._trainable_variables) if self._model is None else self._model
        variables = trained_variables(optimizer, model)
        try:
            rules = variable_rules(optimizer, stock.rule_of(optimizer), variables)
        except UnsupportedError:  # The formula is not known.
            return {name: _Tensor(variable, None, {}) for name, variable in variables.items()}
        rules = {n: stock.as_stored(optimizer, x, dtype_of(variables[n])) for n, x in rules.items()}
        return {
            name: _Tensor(
                variables[name],
                rule,
                stock.slots_of(optimizer, variables[name]) | stock.shared_of(optimizer, rule),
            )
            for name, rule in rules.items()
        }

    def _inputs(
        self, tensors: dict[str, _Tensor], grads: list[Any], variables: list[Any]
    ) -> dict[str, Any]:
        """What the update starts from. Under accumulation it is `due` only now and then."""
        optimizer = self._optimizer
        per_update = optimizer.gradient_accumulation_steps or 1
        names = {optimizer._var_key(tensor.variable): name for name, tensor in tensors.items()}
        found = {}
        for grad, variable in zip(grads, variables, strict=True):
            name = names[optimizer._var_key(variable)]
            if name in found:
                raise ValueError(f"{name!r} is listed twice, but a trace has one gradient for it")
            grad = BACKEND.dense(grad, describe(variable))
            if per_update > 1:
                held = optimizer._accumulated_gradients[optimizer._get_variable_index(variable)]
                grad = averages.mean(averages.accumulated(held, grad), per_update)
            found[name] = grad
        calls = BACKEND.copy(optimizer._iterations)
        lr = optimizer.learning_rate
        lr = BACKEND.copy(lr) if is_variable(lr) else lr
        return {
            "due": keras.ops.equal((calls + 1) % per_update, 0),
            "count": calls // per_update,
            "lr": BACKEND.ops.constant(lr, BACKEND.storable("float64")),
            "grads": found,
            "before": {name: self._copy(t, t.variable) for name, t in tensors.items()},
            "slots": {
                name: {slot: self._copy(tensor, held) for slot, held in tensor.slots.items()}
                for name, tensor in tensors.items()
            },
        }

    def _outputs(self, tensors: dict[str, _Tensor]) -> dict[str, Any]:
        return {"after": {name: self._copy(t, t.variable) for name, t in tensors.items()}}

    def _copy(self, tensor: _Tensor, variable: Any) -> Any:
        """Of the tensor's weight, or of one of its slots."""
        return BACKEND.copy(variable)

    def _write(self, tensors: dict[str, _Tensor], values: dict[str, Any]) -> None:
        if not values["due"]:
            return
        self._recording._seek(int(values["count"]))
        if self._recording._skips():
            self._recording._pass()
            return
        values = keras.tree.map_structure(np.asarray, values)
        count, lr = int(values["count"]), float(values["lr"])
        rules = {t.rule for t in tensors.values() if t.rule and 0 <= lr < np.inf}
        live: dict[Rule | None, Rule] = {rule: rule.replace(lr=lr) for rule in rules}
        seen, is_stock = {}, stock.is_stock(self._optimizer)
        for name, tensor in tensors.items():
            weight, grad = values["before"][name], values["grads"].get(name)
            slots = {
                slot: codec.decoded(x, slot, tensor.rule, weight, is_stock).read()
                for slot, x in values["slots"][name].items()
                if tensor.rule
            }
            seen[name] = Observed(weight, grad, live.get(tensor.rule), lr, count, slots)
        self._recording._add(count, seen, values["after"])


def _holder(value: Any) -> Any:
    return keras.Variable("zeros", tuple(value.shape), dtype_of(value), trainable=False)
