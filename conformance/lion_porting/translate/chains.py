"""Taking the lr's schedule out of an optax transformation, so that the rest can be probed."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import optax

from lion_core import Schedule
from lion_jax._drop_in.chain import Chain

from ..schedules.optax import closed_over, from_optax


def without_schedule(transformation: Any) -> tuple[Any, Schedule] | None:
    """A factory that takes the lr, and the factor on that. None unless there is one schedule."""
    links = list(_links(transformation.init, transformation.update))
    found = [(at, held) for at, link in enumerate(links) if (held := _scheduled_lr(link))]
    if len(found) != 1:
        return None
    ((at, held),) = found
    lr, schedule = from_optax(held["learning_rate"])

    def factory(learning_rate: float) -> Any:
        return optax.chain(*links[:at], optax.scale(held["m"] * learning_rate), *links[at + 1 :])

    return partial(factory, learning_rate=lr), schedule


def _links(init: Any, update: Any) -> Iterator[Any]:
    """The transformations of nested chains, in order."""
    if isinstance(ours := getattr(update, "__self__", None), Chain):
        yield from _links(init, ours.stock.update)
    elif held := _held_by("with_extra_args_support", update):
        yield from _links(init, held["tx"].update)
    elif (held := _held_by("chain", update)) and (starts := _held_by("chain", init)):
        for pair in zip(starts["init_fns"], held["update_fns"], strict=True):
            yield from _links(*pair)
    else:
        yield optax.GradientTransformation(init, update)


def _scheduled_lr(link: Any) -> dict[str, Any]:
    size = _held_by("scale_by_schedule", link.update).get("step_size_fn")
    return _held_by("scale_by_learning_rate", size)


def _held_by(maker: str, function: Any) -> dict[str, Any]:
    """What a function closes over, if that one of optax's made it."""
    is_theirs = inspect.isfunction(function) and function.__module__.startswith("optax.")
    made = is_theirs and function.__qualname__.startswith(f"{maker}.")
    return closed_over(function) if made else {}
