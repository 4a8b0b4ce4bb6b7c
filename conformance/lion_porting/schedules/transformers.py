"""The schedules of Hugging Face's transformers, by the names that its Trainer takes."""

import math
from collections.abc import Mapping
from typing import Any

from lion_core import Schedule
from lion_core._compile.schedule import factor_at

from .building import Scheduled, reading

#: The function that a live `LambdaLR` calls, and the schedule's name.
_LAMBDAS = {
    "_get_constant_lambda": "constant",
    "_get_constant_schedule_with_warmup_lr_lambda": "constant_with_warmup",
    "_get_linear_schedule_with_warmup_lr_lambda": "linear",
    "_get_cosine_schedule_with_warmup_lr_lambda": "cosine",
    "_get_cosine_with_hard_restarts_schedule_with_warmup_lr_lambda": "cosine_with_restarts",
    "_get_cosine_with_min_lr_schedule_with_warmup_lr_rate_lambda": "cosine_warmup_with_min_lr",
    "_get_polynomial_decay_schedule_with_warmup_lr_lambda": "polynomial",
    "_get_inverse_sqrt_schedule_lr_lambda": "inverse_sqrt",
    "_get_wsd_scheduler_lambda": "warmup_stable_decay",
}
#: What a user's own scheduler most often is.
_COMMON = ("linear", "cosine", "constant_with_warmup", "inverse_sqrt")
#: A run may have been resumed with other arguments, so only the last logs are compared.
_LOGS = 3
#: A step, by how many steps it may be late, and its lr.
_Seen = list[tuple[int, int, float]]


def from_transformers(
    name: str, lr: float, warmup: int, total: int, options: Mapping[str, Any] | None = None
) -> Scheduled:
    """From the arguments of `transformers.get_scheduler`, and the optimizer's default lr."""
    with reading(f"the {name} schedule of transformers"):
        rest = {key: value for key, value in (options or {}).items() if value is not None}
        schedule = _read(name, lr, warmup, total, rest)
        if rest:
            raise ValueError(f"its option {', '.join(map(str, rest))} is not known")
        return lr, schedule


def from_lambda(function: Any, lr: float) -> Scheduled:
    """From what a `LambdaLR` calls."""
    inner, options = getattr(function, "func", function), dict(getattr(function, "keywords", {}))
    with reading("this LambdaLR"):
        theirs = getattr(inner, "__module__", "") == "transformers.optimization"
        if not theirs or inner.__name__ not in _LAMBDAS:
            raise ValueError("its function is not one of transformers'")
    warmup, total = options.pop("num_warmup_steps", 0), options.pop("num_training_steps", 0)
    name, default_lr = _LAMBDAS[inner.__name__], options.pop("lr_init", lr)
    return lr, from_transformers(name, default_lr, warmup, total, options)[1]


def from_trainer(
    args: Mapping[str, Any], state: Mapping[str, Any], scheduler: Mapping[str, Any], is_own: bool
) -> Schedule:
    """The one that a Trainer's arguments name. It may have been given another, which is not saved.

    Args:
        args: Under FSDP with sharded state, none are saved.
        state: Its trainer_state.json, whose logged lrs the schedule must give.
        is_own: It made its optimizer. Otherwise the lrs must also rule out other schedules.
    """
    total, steps, base = state["max_steps"], scheduler["last_epoch"], scheduler["base_lrs"][0]
    # An lr is logged before or after the scheduler's step, which a skipped update does not take.
    skipped = max(state["global_step"] - steps, 0)
    logs = [x for x in state["log_history"] if "learning_rate" in x][-_LOGS:]
    seen = [(x["step"], skipped + 1, x["learning_rate"]) for x in logs]
    seen.append((steps, 0, scheduler["_last_lr"][0]))
    if not args:
        return _fitted(seen, base, total)
    warmup = args["warmup_steps"] or args.get("warmup_ratio") or 0
    warmup = int(warmup) if warmup >= 1 else math.ceil(total * warmup)
    name, options = args["lr_scheduler_type"], args.get("lr_scheduler_kwargs") or {}
    _, schedule = from_transformers(name, args["learning_rate"], warmup, total, options)
    if missed := _missed(seen, base, schedule):
        raise ValueError(f"its arguments name a {name} one, which lacks {missed}")
    for other in () if is_own or steps >= total else _COMMON:
        _, rival = from_transformers(other, base, warmup, total)
        if rival != schedule and not _missed(seen, base, rival):
            raise ValueError(f"it was given an optimizer, and its lrs fit both {name} and {other}")
    return schedule


def _missed(seen: _Seen, base: float, schedule: Schedule) -> str | None:
    for step, early, lr in seen:
        ours = (base * factor_at(schedule, at) for at in range(max(step - early, 0), step + 1))
        if not any(math.isclose(x, lr, rel_tol=1e-5, abs_tol=1e-7 * base) for x in ours):
            return f"the lr {lr:.6g} of step {step}"
    return None


def _fitted(seen: _Seen, base: float, total: int) -> Schedule:
    """The last lr gives a line's or a cosine's warm-up, and two others must confirm one of them."""
    step, _, lr = seen[-1]
    factor = min(max(lr / base, 0.0), 1.0)
    shares = {"linear": 1 - factor, "cosine": math.acos(2 * factor - 1) / math.pi}
    warmups = {k: round((step - x * total) / (1 - x)) for k, x in shares.items() if x < 1}
    found = [
        Schedule(k, total, warmup_steps=x) for k, x in warmups.items() if 0 <= x < step < total
    ]
    found = [schedule for schedule in found if not _missed(seen, base, schedule)]
    if len(found) != 1 or len({lr for *_, lr in seen}) < 3:
        raise ValueError("it has no training_args.bin, and its logged lrs do not show a decay")
    return found[0]


def _read(name: str, lr: float, warmup: int, total: int, options: dict[str, Any]) -> Schedule:
    """Removes the options that it reads."""
    if name in ("constant", "constant_with_warmup"):
        options.clear()  # As transformers does.
        return Schedule(warmup_steps=0 if name == "constant" else warmup)
    if name == "inverse_sqrt":
        timescale = options.pop("timescale", 0 if warmup else 10_000)
        return Schedule(name, warmup_steps=warmup, timescale=timescale * (timescale != warmup))
    until = max(total, warmup + 1)  # A short run may end within its warm-up.
    if name == "linear":
        return Schedule(name, until, warmup_steps=warmup)
    if name == "polynomial":
        end, power = options.pop("lr_end", 1e-7) / lr, options.pop("power", 1.0)
        return Schedule(name, until, warmup_steps=warmup, end=end, power=power)
    if name == "cosine_with_restarts":
        return Schedule("cosine", until, warmup_steps=warmup, cycles=options.pop("num_cycles", 1))
    if (cycles := options.pop("num_cycles", 0.5)) != 0.5:
        raise ValueError(f"num_cycles={cycles} is not half a wave")
    if name == "warmup_stable_decay":
        return _warmup_stable_decay(warmup, total, options)
    end = options.pop("min_lr") / lr if "min_lr" in options else options.pop("min_lr_rate", 0.0)
    if name in ("cosine", "cosine_with_min_lr"):
        return Schedule("cosine", until, warmup_steps=warmup, end=end)
    if name == "cosine_warmup_with_min_lr":  # It counts from 1.
        if warmup < 2:
            raise ValueError("it has fewer than 2 steps of warm-up")
        start = options.pop("warmup_lr_rate", 1 / warmup)
        return Schedule("cosine", until - 1, warmup_steps=warmup - 1, start=start, end=end)
    raise ValueError("it is no function of the step alone, or is not known")


def _warmup_stable_decay(warmup: int, total: int, options: dict[str, Any]) -> Schedule:
    decay, low = options.pop("num_decay_steps"), options.pop("min_lr_ratio", 0.0)
    stable = options.pop("num_stable_steps", total - warmup - decay)
    kind, shape = options.pop("decay_type", "cosine"), options.pop("warmup_type", "linear")
    rise: Any = {"warmup_steps": warmup, "warmup": shape, "start": low} if warmup else {}
    if not decay:
        return Schedule("piecewise", boundaries=(warmup + stable,), factors=(low,), **rise)
    return Schedule(kind, warmup + stable + decay, stable_steps=stable, end=low, **rise)
