"""The schedulers of `torch.optim.lr_scheduler`, from their `state_dict`."""

from collections.abc import Mapping
from typing import Any

from lion_core import Schedule
from lion_core._util.lists import listed

from .building import Scheduled, exponential, joined, reading, relative, segment, stepped

#: A saved state does not name its class. These are the keys that give away those with no equal.
_REFUSED = {
    "lr_lambdas": "it calls a function of its own (LambdaLR or MultiplicativeLR)",
    "patience": "it follows a metric (ReduceLROnPlateau)",
    "step_ratio": "it is a CyclicLR",
    "_schedulers": "it multiplies several schedules (ChainedScheduler)",
}
#: The public attributes of torch's own classes. Any other belongs to a subclass.
_KNOWN = {
    "base_lrs",
    "last_epoch",
    "verbose",
    "gamma",
    "step_size",
    "milestones",
    "factor",
    "power",
}
_KNOWN |= {"start_factor", "end_factor", "total_iters", "T_max", "eta_min", "T_0", "T_i", "T_mult"}
_KNOWN |= {"T_cur", "total_steps", "cycle_momentum", "use_beta1"}


def from_torch(state: Mapping[str, Any], group: Mapping[str, Any]) -> Scheduled:
    """For one of the optimizer's groups. Steps are the scheduler's, which may be epochs.

    The momentum that a `OneCycleLR` moves unless `state["cycle_momentum"]` is false is not read.
    """
    with reading("this torch scheduler"):
        base = "max_lr" if "_schedule_phases" in state else "initial_lr"
        return relative(_read(state, group), float(group[base]))


def _read(state: Mapping[str, Any], group: Mapping[str, Any]) -> Schedule:
    if "_milestones" in state:
        return joined([_read(part, group) for part in state["_schedulers"]], state["_milestones"])
    for key, reason in _REFUSED.items():
        if key in state:
            raise ValueError(reason)
    if unknown := [key for key in state if key not in _KNOWN and not key.startswith("_")]:
        raise ValueError(f"it has {listed(unknown)}, unlike torch's own classes")
    lr = float(group["initial_lr"])
    if "_schedule_phases" in state:
        return _one_cycle(state, group)
    if "T_max" in state:
        return segment("cosine", state["T_max"], lr, state["eta_min"])
    if "T_0" in state:
        return segment("cosine", state["T_0"], lr, state["eta_min"], restart_growth=state["T_mult"])
    if "start_factor" in state:
        ends = lr * state["start_factor"], lr * state["end_factor"]
        return segment("linear", state["total_iters"], *ends)
    if "power" in state:
        return segment("linear", state["total_iters"], lr, 0.0, power=state["power"])
    if "factor" in state:
        low, until = lr * state["factor"], state["total_iters"]
        return Schedule("piecewise", peak=low, boundaries=(until,), factors=(lr,))
    if "milestones" in state:
        times = state["milestones"]  # A distributed checkpoint turns every key into a string.
        return stepped(lr, {int(float(at)): state["gamma"] ** n for at, n in times.items()})
    if "gamma" in state:
        return exponential(lr, state["gamma"], state.get("step_size", 1), "step_size" in state)
    raise ValueError("it is of none of torch's own classes")


def _one_cycle(state: Mapping[str, Any], group: Mapping[str, Any]) -> Schedule:
    kind = {"cos": "cosine", "linear": "linear"}[state["_anneal_func_type"]]
    rise, *falls = state["_schedule_phases"]
    start, peak = float(group["initial_lr"]), float(group["max_lr"])
    top, bottom = round(rise["end_step"], 6), round(falls[0]["end_step"], 6)
    warmup: Any = {"warmup_steps": top, "warmup": kind, "start": start} if top > 0 else {}
    if top < 0 or bottom % 1:
        raise ValueError(f"a phase of this OneCycleLR ends at step {min(top, 0) or bottom}")
    cycle = Schedule(kind, bottom, peak=peak, end=float(group[falls[0]["end_lr"]]), **warmup)
    if not falls[1:]:
        return cycle
    last = segment(kind, falls[1]["end_step"] - bottom, start, float(group["min_lr"]))
    return joined([cycle, last], [bottom])
