"""How 8-bit slots train beside float32's: `python -m benchmarks.int8_training`.

It prints two tables: the distance between the two after 60 noisy steps, and the held-out loss of a
small GPT. With `--in-backward` it prints only that loss, for AdamW in float32 and in least memory.
"""

import argparse
import statistics
from collections.abc import Sequence

import numpy as np
import torch

import lion_torch
from lion_core import AdamW, Clip, Lion, NoDecay, Rule, Schedule
from lion_core._define.registry import BUILT_IN
from lion_core._util.progress import progress

from .report import table
from .small_gpt import train

_NOISY_STEPS, _NOISY_SHAPE = 60, (128, 256)


def distance(rule: Rule, spread: float) -> float:
    """Between the ends of the two runs, over float32's way from the start.

    The gradients are pure noise. The logarithm of each element's scale has this standard deviation.
    """
    random = np.random.default_rng(0)
    start, scales = random.normal(size=(2, *_NOISY_SHAPE)).astype(np.float32)
    grads = np.exp(spread * scales) * random.normal(size=(_NOISY_STEPS, *_NOISY_SHAPE))
    ends = []
    for each in (rule, rule.replace(slot_dtype="int8")):
        param, state = start, each.init(start)
        for grad in grads.astype(np.float32):
            param, state = each.step(param, grad, state)
        ends.append(param)
    return float(np.linalg.norm(ends[1] - ends[0]) / np.linalg.norm(ends[0] - start))


def final_loss(rule: Rule, seed: int, steps: int, is_least: bool = False) -> float:
    """If `is_least`, the weights are bfloat16 and step in the backward pass."""
    schedule = Schedule("cosine", steps, warmup_steps=steps // 20)
    rule = rule.replace(schedule=schedule, no_decay=NoDecay(max_rank=1))

    def build(model: torch.nn.Module) -> torch.optim.Optimizer:
        optimizer = lion_torch.from_rule(rule, model.named_parameters())
        if is_least:
            lion_torch.step_in_backward(optimizer)
        return optimizer

    return train(build, seed, steps, torch.bfloat16 if is_least else torch.float32)[0]


def _distances() -> str:
    momentum = {"SGD": {"momentum": 0.9}, "Adafactor": {"momentum": 0.9}}
    rules = [kind(**momentum.get(name, {})) for name, kind in BUILT_IN.items()]
    rows = [[x._name, *(f"{distance(x, spread):.3f}" for spread in (0, 1))] for x in rules]
    return table(["Rule", "Equal scales", "Log-normal scales"], rows)


def _losses(runs: Sequence[tuple[Rule, bool]], seeds: int, steps: int) -> str:
    rows = []
    for rule, is_least in runs:
        losses = [final_loss(rule, x, steps, is_least) for x in progress(range(seeds), "training")]
        figures = ", ".join(f"{loss:.3f}" for loss in losses), f"{statistics.mean(losses):.3f}"
        name = rule._name + ", bfloat16, in backward" * is_least
        rows.append([name, rule.slot_dtype, *figures])
    return table(["Rule", "Slots", "Loss by seed", "Mean"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.int8_training", description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--in-backward", action="store_true")
    options = parser.parse_args()
    lion, adamw = (
        x.replace(slot_dtype="float32", clip=Clip(global_norm=1.0))
        for x in (Lion(1e-3, weight_decay=0.3), AdamW(6e-3, weight_decay=0.1))
    )
    if options.in_backward:  # It cannot clip by the global norm.
        adamw = adamw.replace(clip=None)
        runs = [(adamw, False), (adamw.replace(slot_dtype="int8", kahan=False), True)]
    else:
        print(_distances(), end="\n\n")
        runs = [
            (x.replace(slot_dtype=y), False) for x in (lion, adamw) for y in ("float32", "int8")
        ]
    print(_losses(runs, options.seeds, options.steps))
