"""Recognising a `tf.train.Checkpoint` that does not fit, which would be loaded by position."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from itertools import zip_longest
from typing import Any

import keras
import tensorflow as tf

from lion_core import Rule
from lion_core._frontend import check_rule_id

from .._tf_private import drop, release, saved_values
from . import owners
from .misfit import FOREIGN, OtherVariablesError, warn_of_skipping


class CheckpointGuard(tf.train.experimental.PythonState):
    """The rule and layout in a `tf.train.Checkpoint`, which restores this before any tensor.

    The optimizer's other children are held back until this has checked them. Where they are not,
    state for other variables is refused and not skipped.
    A layout has one line for each variable that `build` makes, such as "exp_avg float32(3, 4)".

    Attributes:
        state: Lists the variables that `build` has `made`, and those that a subclass has `added`.
            A checkpoint that came early restores each as it joins its list. In eval mode it also
            has the training weights that are `kept`.
    """

    #: Whether the last checkpoint was saved in eval mode.
    awaits_kept = False

    def __init__(self, rule: Rule, optimizer: Any) -> None:
        self._rule, self._optimizer = rule, optimizer
        self._layout: list[str] | None = None
        self._paths: list[str] = []
        self._awaited: list[str] | None = None  # From a checkpoint that came before the build.
        self._check_owners: Callable[[Any], None] | None = None
        self.state = tf.Module()
        self.state.made, self.state.added = [], []

    def guarded(self) -> dict[str, Any]:
        """The optimizer's other children."""
        children = {"count": self._optimizer._iterations}
        if isinstance(self._optimizer._learning_rate, keras.Variable):
            children["learning_rate"] = self._optimizer._learning_rate
        return {**children, "state": self.state}

    def build(self, layout: list[str], paths: list[str], variables: list[Any]) -> None:
        """Take the layout of the variables about to be made, and their parameters."""
        try:
            if self._awaited is not None:
                self._compare(self._awaited, layout, paths, variables)
        except OtherVariablesError as error:
            if self._awaited and drop(self.state.made) is None:
                raise
            drop(self.state.added)
            warn_of_skipping(error)
            self._optimizer._iterations.assign(0)  # It came at once, and belongs to those slots.
        self._layout, self._paths = layout, paths

    def serialize(self) -> str:
        optimizer = self._optimizer
        saved = {"rule_id": self._rule._id, "layout": self._layout}
        saved["lr"] = next(iter(optimizer._lr_meanings()))
        saved |= {"kept": True} if optimizer._own.kept else {}
        if self._layout and tf.executing_eagerly():
            saved["count"] = int(optimizer._iterations.numpy())
            saved["owners"] = owners.marks(optimizer._trainable_variables).tolist()
        return json.dumps(saved)

    def deserialize(self, string_value: Any) -> None:
        try:
            self._check(string_value)
            release(self._optimizer, self.guarded())
        except OtherVariablesError as error:
            if (restored := drop(self._optimizer)) is None:
                raise
            self._refuse_in_a_wrapper(restored, error)
            self._optimizer._skip(error)
        finally:
            drop(self._optimizer)

    def _check(self, text: Any) -> None:
        if not isinstance(text, bytes | str):
            raise ValueError(FOREIGN)
        saved = json.loads(text)
        check_rule_id(self._rule, saved["rule_id"])
        optimizer, meanings = self._optimizer, self._optimizer._lr_meanings()
        if (meaning := saved.get("lr", "")) not in meanings:
            raise ValueError(f"the state's lr is {meaning}: give the Partition that reference_lr")
        count, loaded = saved_values(optimizer) or (-1, None)
        # A checkpoint that is written in a graph, or later, has this text from another step.
        self._check_owners = None
        if loaded and saved.get("count") == int(count):
            self._check_owners = partial(owners.check, saved["owners"], loaded=loaded)
        if self._layout is None:
            self._awaited = saved["layout"]
        elif saved["layout"] is not None:
            self._compare(
                saved["layout"], self._layout, self._paths, optimizer._trainable_variables
            )
        elif optimizer._iterations.numpy():
            raise ValueError(FOREIGN)
        self.awaits_kept = saved.get("kept", False)
        if self._layout is not None:
            optimizer._make_room()
        if isinstance(optimizer._learning_rate, keras.Variable):
            optimizer._learning_rate.restored = meanings[meaning]

    def _compare(self, saved: list[str], layout: list[str], paths: list[str], trained: Any) -> None:
        check_owners, self._check_owners = self._check_owners, None
        for found, expected, path in zip_longest(saved, layout, paths):
            if found != expected:
                need = f"{path!r} needs {expected}" if expected else "this optimizer needs no more"
                kind = ValueError if _shapes(saved) == _shapes(layout) else OtherVariablesError
                raise kind(f"the state has {found or 'nothing'} where {need}")
        if check_owners:
            check_owners(trained)

    def _refuse_in_a_wrapper(self, restored: Iterable[Any], error: ValueError) -> None:
        wrappers = (x for x in restored if isinstance(x, keras.optimizers.LossScaleOptimizer))
        if any(wrapper.inner_optimizer is self._optimizer for wrapper in wrappers):
            raise ValueError(
                f"{error}, and a built LossScaleOptimizer would then give the model's weights to "
                "the wrong variables: restore the checkpoint before the optimizer is built"
            ) from None


def _shapes(layout: list[str]) -> list[str]:
    return [line.partition("(")[2] for line in layout]
