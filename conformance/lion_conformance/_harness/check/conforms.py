"""Holding anyone's optimizer to a rule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lion_core import Rule
from lion_core._frontend import check_rule

from ..._common.targets.target import Target, describe, without_exits
from . import situations
from .hints import with_hints
from .judge import judge
from .known import KnownFailures, Source, complaint
from .outcome import Outcome
from .probes import ACCIDENTS, Trial, probes

_SHOWN = 3


@dataclass(frozen=True)
class Report:
    """What `assert_conforms` found. Print it for a line about each vector."""

    _target: Target
    _rule: Rule
    _outcomes: tuple[Outcome, ...]
    _stale: tuple[str, ...]

    @property
    def identical(self) -> bool:
        """Whether every vector that was run gave the reference's own values."""
        return all(outcome.status in ("identical", "not run") for outcome in self._outcomes)

    @property
    def flips(self) -> int:
        """How often a sign went the other way, where its argument was within rounding of zero."""
        return sum(outcome.flips for outcome in self._outcomes)

    @property
    def error(self) -> float:
        """The largest error among the vectors that passed, as a share of the distance travelled."""
        return max(outcome.error for outcome in self._outcomes)

    @property
    def _failures(self) -> list[Outcome]:
        return [outcome for outcome in self._outcomes if outcome.failed and not outcome.known]

    @property
    def _agrees(self) -> bool:
        return not self._failures and not self._stale

    def __str__(self) -> str:
        return self._describe(self._outcomes)

    def __repr__(self) -> str:
        return f"Report(identical={self.identical}, flips={self.flips}, error={self.error:.1e})"

    def _describe(self, outcomes: tuple[Outcome, ...]) -> str:
        verdict = "does not conform" if self._failures else "conforms"
        lines = [f"{self._target.name} {verdict} to {self._rule!r}"]
        lines += [f"  {'(known) ' if x.known else ''}{x}" for x in outcomes]
        if others := [x.vector for x in self._failures if x not in outcomes]:
            lines.append(f"  These fail too: {', '.join(others)}")
        lines += map(complaint, self._stale)
        lines.append(f"It was built as {self._target}")
        in_formula = any(x.vector not in situations.CATCHES for x in self._failures)
        if in_formula and (implied := self._implied()):
            lines.append(f"It has no argument for {implied}, so that must be its own behaviour")
        return "\n".join(lines)

    def _implied(self) -> str:
        """The settings that depart from the rule's defaults, and that the target was not given."""
        given = {"betas" if name == "beta1" else name for name in self._target.settings}
        given |= set() if self._rule.clip else {"clip_eps"}
        departures = self._rule.replace(like=None)._arguments().items()
        return ", ".join(f"{name}={value!r}" for name, value in departures if name not in given)


def assert_conforms(
    target: Any, rule: Rule, *, identical: bool = False, known_failures: Source = ()
) -> Report:
    """Assert that an optimizer computes what `rule` does, on a dozen streams of hard inputs.

    Where its framework has them, it also meets large, strided and many tensors, missing gradients,
    several groups, a weight decay, and a save and load in the middle of a run.

    The target is built with each of the rule's settings that it has an argument for, under any
    usual name (`lr` or `learning_rate`, `betas` or `b1` and `b2`). Bind others with
    `functools.partial`.

    The vectors are float32, with tensors named `weight` and `bias`, and only parameters are
    compared. A setting that the rule leaves at 0, such as momentum, is not tested. The vectors of
    real training are called `weight-decay`, `large-tensor`, `strided`, `many-tensors`,
    `missing-gradients`, `groups` and `save-and-load`.

    Args:
        target: A `torch.optim.Optimizer` class or a function from parameters to one; a Keras
            optimizer class; an optax factory; or a NumPy function
            `step(params, grads, state, lr) -> (params, state)` over dicts of arrays, whose first
            state is None.
        rule: The formula and its numbers, such as `lion_core.AdamW(like="keras")`.
        identical: Ask for the reference's own values, also on subnormals, NaN and infinities.
            Otherwise the target must be close: within what rounding explains.
        known_failures: The names of vectors that are expected to fail, or the `pathlib.Path` of a
            file with one a line. One that passes is an error.

    Returns:
        The sign flips and the error that were found.

    Raises:
        AssertionError: The target differs. The message has the step, element and both values.
        TypeError: The target is of no known kind, cannot be built, or calls `sys.exit`.
        ValueError: Every vector that was run is a known failure, so nothing agreed.
    """
    __tracebackhide__ = True  # For pytest, which then points at the caller's line.
    report = examine(target, rule, identical, known_failures)
    if not report._agrees:
        raise AssertionError(report._describe(tuple(report._failures[:_SHOWN])))
    return report


@without_exits()
def examine(
    target: Any,
    rule: Rule,
    identical: bool,
    known_failures: Source,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Report:
    probed = Target(target, check_rule(rule))
    vectors = probes(rule)
    known = KnownFailures(known_failures, [*(x.name for x in vectors), *situations.CATCHES])
    try:
        driver = probed.start(vectors[0].stream.params)
    except Exception as error:
        raise TypeError(f"cannot build {probed}: {describe(error)}") from error

    due = [Trial(x, probed.start) for x in vectors if identical or x.name not in ACCIDENTS]
    due += situations.situations(probed, rule, driver)
    outcomes = []
    for vector, start, *_ in due:
        if vector.stream.lrs is None or driver.takes_lr:
            outcomes.append(judge(start, vector, close=not identical))
        else:
            reason = "not run, since the target's lr cannot be set"
            outcomes.append(Outcome(vector.name, vector.catches, "not run", reason))
        progress(len(outcomes), len(due))
    outcomes = with_hints(due, known.mark(outcomes), close=not identical)
    report = Report(probed, rule, tuple(outcomes), tuple(known.stale({"": outcomes})))
    if report._agrees and not any(outcome.passed for outcome in outcomes):
        raise ValueError(f"nothing agreed: every vector that {probed.name} ran is a known failure")
    return report
