"""The weights to evaluate, which a model gets by itself wherever it does not train.

No formula leads back from them bit for bit. So eval mode, and only that, keeps a copy of the
training weights, which files hold after the optimizer's variables.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial, wraps
from itertools import takewhile
from typing import Any

import keras
import numpy as np

from lion_core._backend import Job, run
from lion_core._frontend import Tensor, program_for

from .._backends import BACKEND
from . import private
from .front_end import FrontEnd
from .variables import add, dtype_of, holding, is_updated

_EVALUATING = ["evaluate", "test_on_batch", "predict", "predict_on_batch", "export"]


class Evaluating(FrontEnd):
    """For a rule without `evaluate`, it does nothing.

    `_own.mode` is a variable: 0 in train mode, and otherwise 1 more than the count. `_own.kept` is
    None in train mode, and otherwise has the training weights, unless they were not saved.
    """

    _guard: Any

    def eval(self) -> None:
        """Give the model the weights to evaluate and ship, if the rule has `evaluate`.

        `fit`, `evaluate`, `predict` and saving switch by themselves. Only your own loop needs it.
        """
        if not self._can_switch() or self._is_evaluating():
            return
        pairs = self._swapped()
        self._keep([_copy(variable, BACKEND.copy(variable)) for variable, _ in pairs])
        self._own.mode.assign(self._iterations + 1)
        for variable, tensor in pairs:
            self._swap(variable, tensor, "evaluate", variable)

    def train(self) -> None:
        """Give the model its training weights back, bit for bit, but undo no edit or load."""
        if not (self._can_switch() and self._is_evaluating()):
            return
        kept = self._own.kept
        for at, (variable, tensor) in enumerate(self._swapped()):
            how = ("restore", kept[at]) if kept else ("invert_evaluate", variable)
            self._swap(variable, tensor, *how)
        self._leave()

    def finalize_variable_values(self, var_list: Any) -> None:
        """`fit` leaves the model with the weights to evaluate."""
        self.eval()
        super().finalize_variable_values(var_list)

    def _apply(self, *args: Any) -> None:
        if not self.built and self._guard.awaits_kept:
            raise RuntimeError(
                "the checkpoint was saved in eval mode: call optimizer.build(variables) and "
                "optimizer.train() before the forward pass"
            )
        if self._own.kept is not None:
            with BACKEND.once():
                mode = BACKEND.known(self._own.mode)
            if mode is None or mode:
                raise RuntimeError(
                    "the optimizer is in eval mode, as fit leaves it, so the gradients are those "
                    "of the weights to evaluate: call optimizer.train() before the forward pass"
                )
        super()._apply(*args)

    def _can_switch(self) -> bool:
        """On JAX, a step that fails leaves the variables empty. We must not hide its error."""
        held = (self._iterations, *self._trainable_variables)
        return self._own.mode is not None and all(
            vars(x).get("_value", x) is not None for x in held
        )

    def _is_evaluating(self) -> bool:
        """The variables tell, since a loader or a compiled step may have changed them."""
        mode, count = (int(BACKEND.known(x)) for x in (self._own.mode, self._iterations))
        if mode == count + 1:
            return True
        if mode:
            warnings.warn(
                "a compiled step ran in eval mode, so training went on from the weights to "
                "evaluate: call optimizer.train() before your own loop",
                stacklevel=3,
            )
        if mode or self._own.kept is not None:
            self._leave()
        return False

    def _leave(self) -> None:
        self._own.mode.assign(0)
        self._keep(None)

    def _swapped(self) -> list[tuple[Any, Tensor]]:
        pairs = zip(self._trainable_variables, self._tensors(), strict=True)
        return [(v, tensor) for v, tensor in pairs if is_updated(v) and tensor.rule._evaluates]

    def _swap(self, variable: Any, tensor: Tensor, method: str, kept: Any) -> None:
        program = program_for(tensor.rule._swap(method), tensor.dtype, form=tensor.form)
        held = {"param": variable, "grad": kept, **self._slots_of(variable)}
        lr, count = (BACKEND.known(x) for x in (self.learning_rate, self.iterations))
        numbers = {"lr": float(lr), "count": int(count), "index": int(count)}
        numbers |= {name: float(BACKEND.known(x)) for name, x in self._own.shared.items()}
        with BACKEND.computing():
            job = Job(program, {k: BACKEND.as_reals(BACKEND.read(x)) for k, x in held.items()})
            (new,) = run(BACKEND.ops, [job], self._rule()._hypers | numbers)
            variable.assign(BACKEND.from_reals(new["param"], tensor.dtype))

    # The state.

    def build(self, variables: Any) -> None:
        """Make the slots of these variables. The first step does it, if nothing else has."""
        was_built = self.built
        super().build(variables)
        if not was_built:
            self._make_room()

    def _add_mode(self) -> None:
        zero = np.zeros((), dtype_of(self._iterations))
        self._own.mode = add(self, partial(holding, zero, aggregation="only_first_replica"), "mode")

    def _keep(self, kept: list[Any] | None) -> None:
        self._own.kept = kept
        self._guard.state.kept = kept or []

    def _make_room(self) -> None:
        """For the training weights of a `tf.train.Checkpoint` that is being restored."""
        if self._own.mode is not None:
            with BACKEND.once():
                pairs = self._swapped() if self._guard.awaits_kept else ()
                self._keep([_copy(variable, variable) for variable, _ in pairs] or None)

    def _take_over(self, kept: Any) -> None:
        """After the variables were loaded, and with any training weights of the same file."""
        if self._own.mode is not None and self._is_evaluating():
            variables = [variable for variable, _ in self._swapped()]
            self._keep([_copy(variables[at], kept[at]) for at in range(len(kept))])

    def _skip(self, reason: object) -> None:
        """The slots that it evaluates from would pull the loaded weights back to the old ones."""
        if self._own.mode is not None:
            self._start_anew()
        super()._skip(reason)

    def _start_anew(self) -> None:
        super()._start_anew()
        if self._own.mode is not None:
            self._leave()


def _copy(variable: Any, value: Any) -> Any:
    """A variable like that one, which no optimizer or layer tracks."""
    layout = {"layout": x} if (x := getattr(variable, "_layout", None)) else {}
    shape, dtype = tuple(variable.shape), dtype_of(variable)
    copy = keras.Variable("zeros", shape, dtype, trainable=False, name="train_weights", **layout)
    copy.assign(value)
    return copy


@cache
def serve_models() -> None:
    """Keras tells an optimizer only when `fit` ends, so from now on its models tell ours more.

    Callbacks see the weights to evaluate at the end of an epoch, where they keep the best.
    """
    for name in _EVALUATING:
        _wrap(keras.Model, name, _while_evaluating)
    for owner, name in private.savers():
        _wrap(owner, name, _while_evaluating)
    # Keras would take a `compile` of Model's own for one that a user wrote.
    trainer = next(kind for kind in keras.Model.__mro__ if "compile" in vars(kind))
    _wrap(trainer, "compile", _then_evaluating_the_replaced)
    _wrap(keras.Model, "train_on_batch", _training)
    _wrap(keras.callbacks.CallbackList, "on_epoch_begin", _training)
    _wrap(keras.callbacks.CallbackList, "on_train_batch_begin", _then_training)
    _wrap(keras.callbacks.CallbackList, "on_epoch_end", _evaluating)


def _wrap(owner: Any, name: str, around: Callable[..., Iterator[None]]) -> None:
    """Its first argument is a model, or its callbacks."""
    stock, context = getattr(owner, name), contextmanager(around)

    @wraps(stock)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        own = vars(model).get("_model") if owner is keras.callbacks.CallbackList else model
        if not all(x.built for x in _inside(getattr(own, "optimizer", None))):
            own.optimizer.build(own.trainable_variables)
        with context(own, ours) if (ours := _of(own)) else nullcontext():
            return stock(model, *args, **kwargs)

    setattr(owner, name, wrapper)


def _of(model: Any) -> list[Evaluating]:
    """Under any public name, as a GAN has one for each of its networks."""
    held = [x for name, x in getattr(model, "__dict__", {}).items() if name[0] != "_"]
    return list(dict.fromkeys(x for each in held for x in _inside(each) if x.built))


def _inside(held: Any) -> Iterator[Evaluating]:
    """Those that have a mode, or will restore one when they are built. Also within a wrapper."""
    if isinstance(held, Evaluating):
        if held._own.mode is not None or held._guard.awaits_kept:
            yield held
    elif isinstance(held, keras.Optimizer):
        yield from _inside(getattr(held, "inner_optimizer", None))
        yield from _inside(getattr(held, "_inner_optimizers", None))
    elif isinstance(held, list | tuple | dict):
        members = held.values() if isinstance(held, dict) else held
        for member in takewhile(lambda x: isinstance(x, keras.Optimizer), members):  # Not data.
            yield from _inside(member)


def _sync(model: Any) -> None:
    """On JAX, `fit` holds the variables' values until it is asked for them."""
    getattr(model, "state_sync", getattr(model, "jax_state_sync", lambda: None))()


def _switch(model: Any, ours: list[Evaluating], switch: Callable[[Evaluating], None]) -> None:
    for optimizer in ours:
        _sync(model)
        switch(optimizer)


def _training(model: Any, ours: list[Evaluating]) -> Iterator[None]:
    _switch(model, ours, Evaluating.train)
    yield


def _evaluating(model: Any, ours: list[Evaluating]) -> Iterator[None]:
    _switch(model, ours, Evaluating.eval)
    yield


def _while_evaluating(model: Any, ours: list[Evaluating]) -> Iterator[None]:
    _sync(model)
    training = [x for x in ours if not x._is_evaluating()]
    try:
        yield from _evaluating(model, training)
    finally:
        _switch(model, training, Evaluating.train)


def _then_training(model: Any, ours: list[Evaluating]) -> Iterator[None]:
    """A callback may have loaded a file. Unless one has, no device is asked."""
    yield
    _switch(model, [x for x in ours if x._own.kept is not None], Evaluating.train)


def _then_evaluating_the_replaced(model: Any, ours: list[Evaluating]) -> Iterator[None]:
    """Only they know the average, and the next optimizer would start from the training weights."""
    _sync(model)
    yield
    _switch(model, [x for x in ours if x not in _of(model)], Evaluating.eval)
