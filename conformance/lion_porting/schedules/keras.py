"""The schedules of `keras.optimizers.schedules`, as Keras serializes them."""

from collections.abc import Mapping
from typing import Any

from lion_core import Schedule

from .building import Scheduled, exponential, joined, reading, relative, segment


def from_keras(serialized: Mapping[str, Any]) -> Scheduled:
    """From a "class_name" and its "config". Keras's steps are micro-batches."""
    with reading(f"Keras's {serialized.get('class_name')}"):
        if str(serialized.get("module", "keras")).partition(".")[0] != "keras":
            raise ValueError("it is not Keras's own")
        return relative(_read(serialized["class_name"], serialized["config"]))


def _read(name: str, config: Mapping[str, Any]) -> Schedule:
    if name == "PiecewiseConstantDecay":  # A boundary is the last step of the value before it.
        first, *rest = config["values"]
        boundaries = tuple(at + 1 for at in config["boundaries"])
        return Schedule("piecewise", peak=first, boundaries=boundaries, factors=tuple(rest))
    lr, steps = config["initial_learning_rate"], config.get("decay_steps", 0)
    if name == "ExponentialDecay":
        return exponential(lr, config["decay_rate"], steps, config["staircase"])
    if name == "PolynomialDecay":
        if config["cycle"]:
            raise ValueError("it has cycle=True")
        return segment("linear", steps, lr, config["end_learning_rate"], power=config["power"])
    if name == "CosineDecayRestarts":
        restarts = {"restart_growth": config["t_mul"], "rate": config["m_mul"]}
        return segment("cosine", config["first_decay_steps"], lr, lr * config["alpha"], **restarts)
    if name != "CosineDecay":
        raise ValueError("we have no decay of its form")
    peak, warmup = config["warmup_target"], config["warmup_steps"]
    if peak is None:
        peak, warmup = lr, 0
    decay = segment("cosine", steps, peak, peak * config["alpha"])
    return joined([segment("linear", warmup, lr, peak), decay], [warmup]) if warmup else decay
