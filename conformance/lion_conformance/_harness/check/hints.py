"""What the runs that pass say about those that fail."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..._common.options import other_options
from ..vectors.streams import Stream
from .judge import judge
from .outcome import Difference, Outcome
from .probes import Trial, probe


def with_purposes(outcomes: Sequence[Outcome], rules: Sequence[str]) -> list[Outcome]:
    """What a vector catches is a hint if others of its rule pass, and no other kind of it fails."""
    failing, passing = defaultdict(set), set()
    for outcome, rule in zip(outcomes, rules, strict=True):
        if outcome.passed:
            passing.add(rule)
        elif outcome.failed:
            failing[rule].add(outcome.catches)
    return [
        replace(x, hint=f"No other kind of vector fails. This one is meant to catch: {x.catches}")
        if x.status == "differs" and rule in passing and len(failing[rule]) == 1
        else x
        for x, rule in zip(outcomes, rules, strict=True)
    ]


def with_hints(trials: Sequence[Trial], outcomes: Sequence[Outcome], close: bool) -> list[Outcome]:
    """Other options under which all agrees, or else what a control or the other vectors show."""
    pairs = list(zip(trials, outcomes, strict=True))
    run = sorted(
        (pair for pair in pairs if pair[1].passed or pair[1].status == "differs"), key=_key
    )
    if run and run[0][1].status == "differs" and not run[0][1].known:
        for options in other_options(trials[0].vector.rule):
            if all(_passes(trial, close, options) for trial, x in run if not x.known):
                shown = ", ".join(f"{name}={value!r}" for name, value in options.items())
                hinted = replace(
                    run[0][1], hint=f"Every vector agrees with a rule that has {shown}"
                )
                return [hinted if outcome is run[0][1] else outcome for outcome in outcomes]
    found = with_purposes(outcomes, [""] * len(outcomes))
    sound = not any(x.failed and not x.known for trial, x in pairs if not trial.control)
    for at, (trial, outcome) in enumerate(pairs):
        if trial.control and outcome.failed:
            isolated = sound and _passes(trial.control(outcome), close, {})
            hint = f"It passes the same steps {trial.without}. That points to: {outcome.catches}"
            found[at] = replace(outcome, hint=hint * isolated)
        elif outcome.difference and _never_had_a_gradient(trial.vector.stream, outcome.difference):
            found[at] = replace(outcome, hint="That element's gradients so far are all exactly 0.")
    return found


def _never_had_a_gradient(stream: Stream, at: Difference) -> bool:
    return not any(rows[tuple(at.element)] for rows in stream.grads[at.tensor][: at.step])


def _key(pair: tuple[Trial, Outcome]) -> tuple[bool, bool]:
    """Failures first, since they rule most options out at once."""
    return pair[1].known, pair[1].passed


def _passes(trial: Trial, close: bool, options: dict[str, Any]) -> bool:
    vector = trial.vector
    with suppress(TypeError, ValueError):  # The options do not go with this vector's settings.
        other = probe(vector.rule.replace(**options), vector.name, "", vector.stream)
        return judge(trial.start, other, close=close).passed
    return False
