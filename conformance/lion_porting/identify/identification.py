"""Probe, fit, label and confirm."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lion_conformance._common.targets.target import without_exits
from lion_core import Adagrad, Lion, Rule
from lion_core._frontend import BUILT_IN

from ..fit import Fit, Run, fit
from ..fit.candidates import can_fit
from . import confirm
from .clipping import find_clip
from .labels import labelled
from .narrow import with_narrow_slots
from .probed import SHAPES, Probed
from .probes import general_runs, near_tie_run

_NEAR_TIE_ROUNDS = 8
_NEAR_ENOUGH = 0.2  # The error of a Lion that is worth those rounds.
_STAGES = 3


@dataclass(frozen=True, kw_only=True)
class Identification:
    """What `identify` found. Print it for a summary.

    Attributes:
        rule: The rule that reproduces it, or None if none of ours does.
        nearest: That rule, or else the one that came nearest.
        error: How far the nearest rule's steps are from the optimizer's, as a share of their size:
            a root mean square over the probes.
        dialects: The libraries that have this formula, the likeliest first. That one is the rule's
            `like`.
        undetermined: The settings that the probes could not tell from another value.
        notes: What else there is to know, in sentences.
    """

    rule: Rule | None
    nearest: Rule
    error: float
    dialects: tuple[str, ...]
    undetermined: tuple[str, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        if self.rule is None:
            lines = ["None of our rules reproduces it.", f"Nearest: {self.nearest!r}"]
        else:
            lines = [repr(self.rule), f"Confirmed on fresh streams of up to {confirm.STEPS} steps."]
            libraries = ", ".join(self.dialects) or "none of the known ones"
            lines.append(f"Libraries with this formula: {libraries}")
        if self.undetermined:
            lines.append(f"Cannot be told from another value: {', '.join(self.undetermined)}")
        return "\n".join([*lines, *self.notes])


def identify(target: Any) -> Identification:
    """Find the rule and the settings that reproduce an optimizer, from its steps alone.

    Args:
        target: A `torch.optim.Optimizer` class or a function from parameters to one; a Keras
            optimizer class or a function that builds one; an optax factory or transformation; or a
            NumPy function `step(params, grads, state, lr) -> (params, state)` over dicts of
            arrays, whose first state is None. Bind arguments with `functools.partial`.

    Raises:
        TypeError: The target is of no known kind, fails to run, or calls `sys.exit`.
        ValueError: It turns finite gradients into weights that are not, or never moves a weight.

    Example:
        >>> def step(params, grads, state, lr=0.25):
        ...     return {name: params[name] - lr * grads[name] for name in params}, state
        >>> identify(step).rule.lr
        0.25
    """
    return examine(target)


@without_exits()
def examine(
    target: Any, progress: Callable[[int, int], None] = lambda done, total: None
) -> Identification:
    probed = Probed(target)
    known = {"clip": find_clip(probed)}
    runs = general_runs(probed, known["clip"], "probe")
    if not any(map(_moves, runs)):
        raise ValueError(f"{probed.name} moved no weight in any probe: is its lr 0?")
    progress(1, _STAGES)
    found = _sharpened(fit(runs, known=known), probed, runs, known)
    progress(2, _STAGES)

    if not found.explains and (rules := with_narrow_slots(probed, found, runs, known)):
        note = "It keeps slots in 16 bits, so this is the plainest rule within their rounding."
        dialects = tuple(x.like for x in rules if x.like)
        about: dict[str, Any] = {"error": found.error, "undetermined": (), "notes": (note,)}
        return Identification(rule=rules[0], nearest=rules[0], dialects=dialects, **about)
    if not found.explains:
        return _unexplained(*_nearest(found, runs, known))
    rules = labelled(found, probed.framework)
    rule = rules[0] if rules else found.rule
    if objection := confirm.objection(probed, rule):
        return _unexplained(found, f"That fits the probes, but it is wrong {objection}.")
    limits = dict(_limits(probed, rule))
    return Identification(
        rule=rule,
        nearest=rule,
        error=found.error,
        dialects=tuple(str(x.like) for x in rules),
        undetermined=tuple(dict.fromkeys([*found.undetermined, *filter(None, limits.values())])),
        notes=tuple(limits),
    )


def _unexplained(found: Fit, note: str) -> Identification:
    nothing: dict[str, Any] = {"rule": None, "dialects": (), "undetermined": ()}
    return Identification(nearest=found.rule, error=found.error, notes=(note,), **nothing)


def _moves(run: Run) -> bool:
    steps = list(run.steps)
    return any((steps[-1].weights[name] != start).any() for name, start in run.start.items())


def _sharpened(found: Fit, probed: Probed, runs: list[Run], known: dict[str, Any]) -> Fit:
    """Lion's betas, narrowed down until a run of fresh near-ties agrees with them."""
    for turn in range(_NEAR_TIE_ROUNDS):
        guess = found.rule
        if not isinstance(guess, Lion) or found.error > _NEAR_ENOUGH:
            break
        runs = [*runs, near_tie_run(probed, guess, f"ties {turn}")]
        found = fit(runs, known=known, near=guess)
        if found.rule == guess or (turn > 3 and not found.explains):
            break
    return found


def _nearest(found: Fit, runs: list[Run], known: dict[str, Any]) -> tuple[Fit, str]:
    """For an optimizer that no rule explains, unless its lr follows a schedule of its own."""
    own_lr = [run for run in runs if all(step.lr is None for step in run.steps)]
    scheduled = fit(own_lr, known=known, varying_lr=True)
    if scheduled.explains and scheduled.lrs and len(set(scheduled.lrs)) > 1:
        lrs = ", ".join(f"{lr:.6g}" for lr in scheduled.lrs)
        note = f"That fits under a schedule, whose lr changes from step to step: {lrs}, ..."
        found = scheduled
    else:
        note = f"Its steps are off by {found.error:.2g} of their size."
    *untried, last = [name for name, kind in BUILT_IN.items() if not can_fit(kind())]
    return found, (
        f"{note} {', '.join(untried)} and {last} are not tried: "
        "`lion-suite check --rule` tests for one of those."
    )


def _limits(probed: Probed, rule: Rule) -> Iterator[tuple[str, str | None]]:
    """What probes cannot show: each as a sentence, with the setting that it leaves open."""
    if probed.given_lr is not None:
        yield f"It has no lr of its own, so it was given {probed.given_lr}.", None
    if not probed.takes_lr:
        yield "Its lr cannot be set from outside, so a changing lr was not tried.", None
    if isinstance(rule, Adagrad) and rule.eps_in_root:
        yield "Inside the root, eps and initial_accumulator_value act only as their sum.", "eps"
    if isinstance(rule, Lion) and rule.caution:
        yield "caution_floor acts only when nearly all of a tensor disagrees.", "caution_floor"
    if rule.no_decay:
        tensors = ", ".join(f"{name!r} of shape {shape}" for name, shape in SHAPES.items())
        yield f"no_decay is what it did to the probes' tensors: {tensors}.", "no_decay"
