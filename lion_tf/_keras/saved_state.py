"""Loading saved state, which Keras would do by position whether it fits or not."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from lion_core import Rule
from lion_core._frontend import check_rule_id
from lion_core._util.dtypes import name_of

from .._backends import BACKEND
from . import owners
from .codes import forget_reads, numbers, raw
from .migration import Conversion, LearningRate
from .misfit import FOREIGN, OtherVariablesError

#: Beside the group of an optimizer's variables in an HDF5 file, where Keras does not look.
_MARKS = "trained"


class Stamp(keras.Variable):
    """An optimizer's first variable: its rule's number, and a checksum of its layout.

    It takes no other value. So code that loads variables one by one, as `LossScaleOptimizer` does
    for the optimizer inside it, stops here before it has changed any. Zeros pass, and change
    nothing: they come from resetting every variable. The checksum also tells what the lr means.
    """

    def __init__(
        self, rule: Rule, layout: Sequence[str], meanings: Mapping[str, Conversion | None], lr: Any
    ) -> None:
        self._rule, self._lr = rule, [lr] if isinstance(lr, LearningRate) else []
        text = "\n".join(layout)
        self._known = {zlib.crc32((text + word).encode()): x for word, x in meanings.items()}
        dtype = "int64" if BACKEND.storable("int64") == "int64" else "uint32"
        self._numbers = np.array([rule._id, next(iter(self._known))], dtype)
        super().__init__(
            self._numbers.copy(), dtype=dtype, trainable=False, aggregation="none", name="stamp"
        )

    def check_rule(self, value: Any) -> None:
        value = np.asarray(value)
        if value.shape != (2,) or (value.any() and name_of(value.dtype) not in ("int64", "uint32")):
            raise ValueError(FOREIGN)
        check_rule_id(self._rule, int(value[0]))

    def conversion(self, value: Any) -> Conversion | None:
        """That of the lr which was saved with this value. Refuses one that does not fit."""
        if value is None or not np.any(value):
            return None
        self.check_rule(value)
        if int(value[1]) not in self._known:
            raise ValueError(
                f"the state has other slots, shapes or dtypes than this {self._rule._name}"
            )
        return self._known[int(value[1])]

    def assign(self, value: Any) -> Any:
        convert = self.conversion(BACKEND.known(value))
        for lr in self._lr:
            lr.next_assigned = convert
        return super().assign(self._numbers)  # On JAX, `fit` has taken the old array away.


class Stored:
    """The values in Keras's store of a file, by position."""

    def __init__(self, store: Any, places: range | None = None) -> None:
        self._store, self._places = store, range(len(store.keys())) if places is None else places

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, at: int) -> np.ndarray:
        return np.asarray(self._store[str(self._places[at])])

    def split_off(self, first: int, rest: int) -> "Stored":
        """Give up the last values, if there are just so many of both."""
        at = first if len(self) == first + rest else len(self)
        self._places, last = self._places[:at], self._places[at:]
        return Stored(self._store, last)


class State:
    """Values for an optimizer's variables. Making it refuses those that do not fit.

    Each is read when it is needed, so that no second copy of the whole state is held.
    """

    def __init__(self, optimizer: Any, variables: list[Any], values: Any) -> None:
        self._optimizer, self._variables, self._values = optimizer, variables, values
        count = len(values)
        stamp = variables[0] if count and isinstance(variables[0], Stamp) else None
        if stamp is not None:
            stamp.check_rule(self._value(0))
        if count != len(variables):
            raise OtherVariablesError(
                f"the state has {count} variables, but this optimizer has {len(variables)}"
            )
        for at, variable in enumerate(variables):
            _check(variable, self._value(at))
        if stamp is not None:
            stamp.conversion(self._value(0))

    def load(self) -> None:
        negated = self._optimizer._negated_slots()
        for at, variable in enumerate(self._variables):
            value = self._value(at)
            if value.dtype == np.int8 and "float" in variable.dtype:
                value = numbers(value, id(variable) in negated)
            variable.assign(value)

    def load_from(self, store: Any, then: Callable[[], None] = lambda: None) -> None:
        """As `load`, unless the `.keras` or `.weights.h5` file shows that they are another's.

        The model's weights show that, and some may be loaded after the optimizer.
        """
        group, trained = _group(store), self._optimizer._trainable_variables
        saved = group and group.parent.get(_MARKS, getlink=True)  # A link may lead to another file.
        marks = group.parent[_MARKS] if type(saved).__name__ == "HardLink" else ()
        marks = np.array(marks) if np.shape(marks) == (len(trained), owners.WIDTH) else ()

        def load() -> None:
            owners.check(marks, trained, lambda variable: variable.numpy())
            forget_reads(self._variables)
            self.load()
            then()

        def load_and_close() -> None:
            try:
                store.get(path)
                load()
            except OtherVariablesError as error:
                if self._is_loaded():  # By a LossScaleOptimizer, which asks no questions.
                    self._optimizer._start_anew()
                self._optimizer._skip(error)
            finally:
                close()

        try:
            load()
        except OtherVariablesError:
            path, close, store.close = store._h5_entry_path, store.close, load_and_close

    def _is_loaded(self) -> bool:
        pairs = ((v, self._value(at)) for at, v in enumerate(self._variables))
        slots = ((v, x) for v, x in pairs if v.ndim and not isinstance(v, Stamp))
        return all(
            np.array_equal((raw(v) if x.dtype == np.int8 else v).numpy(), x) for v, x in slots
        )

    def _value(self, at: int) -> np.ndarray:
        value = self._values[at]
        return np.asarray(value.numpy() if isinstance(value, keras.Variable) else value)


def save_owners(optimizer: Any, store: Any) -> None:
    if optimizer.built and (group := _group(store)):
        group.parent[_MARKS] = owners.marks(optimizer._trainable_variables)


def _group(store: Any) -> Any:
    """The HDF5 group behind Keras's store, unless that has several files."""
    group = None if hasattr(store, "sharding_config") else getattr(store, "_h5_entry_group", None)
    return group if hasattr(group, "parent") and hasattr(store, "_h5_entry_path") else None


def _check(variable: Any, value: np.ndarray) -> None:
    if value.shape not in (shape := tuple(raw(variable).shape), tuple(variable.shape)):
        raise OtherVariablesError(
            f"the state for {variable.path!r} has shape {value.shape}, but must have {shape}"
        )
    if (value.dtype == np.int16) != (variable.dtype == "int16") and value.any():
        raise ValueError(
            f"the state for {variable.path!r} has dtype {value.dtype}, but must have "
            f"{variable.dtype}: only one of the two optimizers has a carry"
        )
