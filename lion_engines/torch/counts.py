"""The "step" in each parameter's state.

As in torch.optim it is a tensor, so code that zeroes every tensor of the state resets it too. A
step must see any such edit, and cannot afford to read each tensor.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import repeat
from operator import itemgetter, setitem, sub
from typing import Any

import torch
from torch import Tensor

from lion_core._util.checks import MAX_COUNT

from . import capture
from .checks import State
from .private import version

_EXACT_IN_FLOAT32 = 2**24
_STEP = itemgetter("step")


class HostCounts:
    """As in torch.optim, a count stays the tensor that it was, for all who hold or share it."""

    def adopt(self, states: Sequence[State], old: Sequence[Any], devices: Sequence[Any]) -> None:
        """Take over the checked int in each of `states`, which are copies of the `old` ones."""
        self._values = [state["step"] for state in states]
        for state, before in zip(states, old, strict=True):
            kept, step = (before or {}).get("step"), state["step"]
            state["step"] = kept if _can_count_on(kept, step) else count_tensor(step)
        self._views = [state["step"].numpy().reshape(1).data for state in states]
        self._addresses, self._left = _addresses(states), b"".join(self._views)
        limits = (_EXACT_IN_FLOAT32 if x.format == "f" else MAX_COUNT for x in self._views)
        self._room = min(map(sub, limits, self._values))

    def are_in(self, states: Sequence[Any]) -> bool:
        """Whether the states hold these counts, just as the last step left them."""
        is_same = self._room > 0 and _addresses(states) == self._addresses
        return is_same and b"".join(self._views) == self._left

    def value(self, place: int) -> int:
        """One parameter's count, as a runner takes it."""
        return self._values[place]

    def advance(self) -> None:
        self._room -= 1
        self._values = [value + (value < MAX_COUNT) for value in self._values]
        list(map(setitem, self._views, repeat(0), self._values))
        self._left = b"".join(self._views)


class UnkeptCounts:
    """For a state without a "step", as in torch's SGD. They only tell the first step apart."""

    def adopt(self, states: Sequence[State], old: Sequence[Any], devices: Sequence[Any]) -> None:
        self._values = [state.pop("step") for state in states]

    def are_in(self, states: Sequence[Any]) -> bool:
        return True

    def value(self, place: int) -> int:
        return self._values[place] if self._values else 1

    def advance(self) -> None:
        self._values = []


class DeviceCounts:
    """Tensors that a CUDA graph can advance. Reading them would wait, so versions show edits.

    A count that is on its device stays the same tensor, since a graph may hold it. New ones are
    the elements of one array, which is advanced as a whole for as long as all of them are stepping.
    """

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._arrays: list[tuple[Tensor, Sequence[Tensor]]] = []
        self._advanced: list[Tensor] = []
        self._left: list[tuple[int, Any]] = []

    def adopt(self, states: Sequence[State], old: Sequence[Any], devices: Sequence[Any]) -> None:
        lacking: dict[torch.device, list[State]] = {}
        with torch.inference_mode(False):  # Its tensors have no version.
            for state, before, device in zip(states, old, devices, strict=True):
                count = (before or {}).get("step")
                if isinstance(count, Tensor) and (count.dtype, count.device) == (
                    torch.long,
                    device,
                ):
                    state["step"] = count.fill_(state["step"])
                else:
                    lacking.setdefault(device, []).append(state)
            for device, own in lacking.items():
                array = torch.tensor(
                    [state["step"] for state in own], dtype=torch.long, device=device
                )
                self._arrays.append((array, array.unbind()))
                for state, count in zip(own, self._arrays[-1][1], strict=True):
                    state["step"] = count
        self._tensors = [state["step"] for state in states]
        used = set(self._tensors)
        self._arrays = [(array, xs) for array, xs in self._arrays if not used.isdisjoint(xs)]
        whole = {x: array for array, xs in self._arrays if used.issuperset(xs) for x in xs}
        self._advanced = list(dict.fromkeys(whole.get(x, x) for x in self._tensors))
        self._left = _versions(self._tensors)

    def are_in(self, states: Sequence[Any]) -> bool:
        try:
            return _versions([state["step"] for state in states]) == self._left
        except (AttributeError, KeyError, TypeError):
            return False

    def value(self, place: int) -> Tensor:
        return self._tensors[place]

    def advance(self) -> None:
        capture.advance_tensors(self._advanced)
        self._left = _versions(self._tensors)


class TracedCounts:
    """Plain ints, for a mode in which a new tensor would hold no value."""

    def adopt(self, states: Sequence[State], old: Sequence[Any], devices: Sequence[Any]) -> None:
        self._states = states

    def are_in(self, states: Sequence[Any]) -> bool:
        return False

    def value(self, place: int) -> int:
        return self._states[place]["step"]

    def advance(self) -> None:
        capture.advance(self._states, "step")


#: The counts of some of the parameters that are being stepped.
Counts = HostCounts | UnkeptCounts | DeviceCounts | TracedCounts


def with_numbers(states: Sequence[Any]) -> list[Any]:
    """The states, or copies in which a count on a device is a number. It waits once a device."""
    result, places = list(states), defaultdict(list)
    for at, state in enumerate(states):
        count = state.get("step") if isinstance(state, dict) else None
        if type(count) is Tensor and not (count.is_cpu or count.ndim):
            places[count.device, count.dtype].append(at)
    for own in places.values():
        for at, count in zip(
            own, torch.stack([states[at]["step"] for at in own]).tolist(), strict=True
        ):
            result[at] = {**states[at], "step": count}
    return result


def count_tensor(step: int) -> Tensor:
    """In torch.optim's dtype, for as long as that can count."""
    dtype = scalar_dtype() if step < _EXACT_IN_FLOAT32 else torch.float64
    return torch.full((), step, dtype=dtype, device="cpu")


def scalar_dtype() -> torch.dtype:
    """In which torch.optim keeps counts and other scalars."""
    return torch.promote_types(torch.get_default_dtype(), torch.float32)


def _can_count_on(x: Any, step: int) -> bool:
    if type(x) is not Tensor or not x.is_cpu or x.requires_grad or x.numel() != 1:
        return False
    is_wide = x.dtype in (torch.float64, torch.int64)
    return (is_wide or (x.dtype == torch.float32 and step < _EXACT_IN_FLOAT32)) and x.item() == step


def _addresses(states: Sequence[Any]) -> list[int] | None:
    try:
        return list(map(Tensor.data_ptr, map(_STEP, states)))
    except (KeyError, TypeError):
        return None


def _versions(tensors: Sequence[Tensor]) -> list[tuple[int, Any]]:
    return [(id(tensor), version(tensor)) for tensor in tensors]
