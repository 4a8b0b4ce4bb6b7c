"""`audit`, as a Keras callback."""

import math
from typing import Any

import keras
import numpy as np

from lion_core import Rule
from lion_core._frontend import for_weights
from lion_porting.audit import UNGROUPED, ArrayAudit, Audit, Update, can_thin, thinned
from lion_tf._backends import BACKEND, check_backend
from lion_tf._keras.dialect import DIALECTS
from lion_tf._keras.drop_in import DropIn
from lion_tf._keras.front_end import FrontEnd
from lion_tf._keras.layers import weights_of
from lion_tf._keras.variables import is_updated

from .. import codec
from . import stock
from .model import named_variables, trained_variables, variable_rules
from .recording import _Hook, _patch, _Tensor


class AuditCallback(keras.callbacks.Callback):
    """Tells whether the first steps of `fit` are those that the optimizer declares, and prints it.

    It changes no value, and takes itself off after its steps.

    Args:
        expect: The rule that the steps should follow, in place of what the optimizer declares.
            Unless it has a schedule, that of the optimizer takes the place of its lr.
        steps: The number of updates to watch.

    Attributes:
        audit: That of the latest `fit`, with its `faults`, `unjudged` and `passed`.
    """

    def __init__(self, expect: Rule | None = None, steps: int = 5) -> None:
        super().__init__()
        self.audit = Audit(expect, steps)
        self._expect, self._steps, self._is_due = expect, steps, False

    def on_train_begin(self, logs: Any = None) -> None:
        self.audit.close()
        self.audit, self._is_due = _KerasAudit(self._model, self._expect, self._steps), True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._is_due:
            keras.tree.map_structure(BACKEND.known, logs)  # JAX runs ahead of Python.
            if self.audit._seen >= self._steps:
                self.on_train_end()

    def on_train_end(self, logs: Any = None) -> None:
        if self._is_due:
            self._is_due = False
            self.audit.close()
            print(f"\n{self.audit}")


class _KerasAudit(ArrayAudit):
    def __init__(self, model: Any, expect: Rule | None, steps: int) -> None:
        super().__init__(expect, steps)
        optimizer = stock.unwrapped(model.optimizer)
        check_backend()
        if BACKEND.replicas(optimizer) > 1:
            raise ValueError("audit cannot follow several replicas: audit a run on one device")
        hook = _AuditHook(self, optimizer, model)
        self._on_close(lambda: model.make_train_function(force=True))
        _patch(self, optimizer, "_backend_apply_gradients", hook.apply)  # type: ignore[arg-type]
        _patch(self, model, "make_train_function", hook.make_train_function)  # type: ignore[arg-type]
        model.make_train_function(force=True)

    def _count_step(self) -> None:
        """The callback closes it, since this is called from inside the step."""
        self._seen, self._judged = self._seen + 1, None


class _AuditHook(_Hook):
    """As for `record`, but with samples."""

    def __init__(self, audit: _KerasAudit, optimizer: Any, model: Any) -> None:
        super().__init__(audit, optimizer, model)  # type: ignore[arg-type]
        self._audit, self._reasons = audit, dict[str, str]()

    def _tensors(self) -> dict[str, _Tensor]:
        optimizer, expect = self._optimizer, self._audit._expect
        variables = trained_variables(optimizer, self._model)
        kind: Any = next((x for x in type(optimizer).__mro__ if x in DIALECTS), None)
        rules: dict[str, Rule] = {}
        reason = f"the formula of {type(optimizer).__name__} is not known: pass expect="
        try:
            if expect is not None:
                rule = for_weights(expect, weights_of(self._model)) if expect._parts else expect
                rules = variable_rules(None, rule, variables)
            elif isinstance(optimizer, FrontEnd):  # The live lr may be traced, and comes later.
                rule = optimizer._rule()
                if isinstance(optimizer, DropIn):
                    rule = optimizer._rule_for(list(variables.values()))
                rules = variable_rules(optimizer, rule, variables)
            elif kind:
                rule = DIALECTS[kind].rule(optimizer, {}, list(variables.values()))
                rules = variable_rules(optimizer, rule, variables)
        except TypeError as error:
            reason = str(error)
        if optimizer.use_ema and optimizer.ema_overwrite_frequency:
            rules, reason = {}, "the optimizer overwrites it with its average"

        found = {}
        for name, variable in named_variables(self._model).items():
            slots = {}
            if name in rules and isinstance(optimizer, FrontEnd):
                slots = stock.slots_of(optimizer, variable) | stock.shared_of(
                    optimizer, rules[name]
                )
            elif name in rules and kind:
                slots = DIALECTS[kind].slots(optimizer, variable)
            if name in variables or (variable.trainable and is_updated(variable)):
                found[name] = _Tensor(variable, rules.get(name), slots)
                self._reasons[name] = reason if name in variables else UNGROUPED
        return found

    def _copy(self, tensor: _Tensor, variable: Any) -> Any:
        is_whole = tensor.rule is not None and not can_thin(tensor.rule)
        if is_whole or tuple(variable.shape) != tuple(tensor.variable.shape):
            return BACKEND.copy(variable)
        found = thinned(variable, _take)
        return BACKEND.copy(variable) if found is variable else found

    def _inputs(
        self, tensors: dict[str, _Tensor], grads: list[Any], variables: list[Any]
    ) -> dict[str, Any]:
        values, ops = super()._inputs(tensors, grads, variables), keras.ops
        whole = values["grads"]
        values["grads"] = {
            name: thinned(x, _take) if can_thin(tensors[name].rule or "") else x
            for name, x in whole.items()
        }
        values["norms"] = {n: ops.norm(ops.ravel(ops.cast(x, "float32"))) for n, x in whole.items()}
        values["finite"] = {
            name: ops.all(ops.isfinite(BACKEND.read(x.variable))) for name, x in tensors.items()
        }
        return values

    def _outputs(self, tensors: dict[str, _Tensor]) -> dict[str, Any]:
        held = {name: x for name, x in tensors.items() if "carry" in x.slots}
        carries = {name: self._copy(x, x.slots["carry"]) for name, x in held.items()}
        return super()._outputs(tensors) | {"carries": carries}

    def _write(self, tensors: dict[str, _Tensor], values: dict[str, Any]) -> None:
        if not values["due"] or self._audit._seen >= self._audit._steps:
            return
        values = keras.tree.map_structure(np.asarray, values)
        updates = {name: self._update(name, x, values) for name, x in tensors.items()}
        self._audit._add(updates, math.hypot(*map(float, values["norms"].values())))

    def _update(self, name: str, tensor: _Tensor, values: dict[str, Any]) -> Update:
        before, count, lr = values["before"][name], int(values["count"]), float(values["lr"])
        is_finite = bool(values["finite"][name] and not np.isnan(values["norms"].get(name, 0)))
        seen = before, values["grads"].get(name), values["after"][name], is_finite
        if (rule := tensor.rule) is None or not 0 <= lr < np.inf:
            return Update(*seen, self._reasons[name] if rule is None else f"its lr is {lr}")
        if self._audit._expect is None or callable(self._optimizer._learning_rate):
            rule = rule if self._audit._expect and rule.schedule else rule.replace(lr=lr)
        rule, is_stock = rule._alone(), stock.is_stock(self._optimizer)
        held = values["slots"][name].items()
        slots = {k: codec.decoded(x, k, rule, before, is_stock).read() for k, x in held}
        is_readable = slots.keys() >= rule._slots_of(before.shape).keys()
        return Update(
            *seen,
            rule._at(count),
            rule._next_lr(count),
            count,
            slots if is_readable else None if count else {},
            values["carries"].get(name),
            type(self._optimizer).__module__.startswith("keras."),
        )


def _take(x: Any, places: np.ndarray) -> Any:
    value = BACKEND.read(x) if isinstance(x, keras.Variable) else x
    return keras.ops.take(keras.ops.reshape(value, [-1]), places.astype(np.int32))
