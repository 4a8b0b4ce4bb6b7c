"""`lion-suite check` without a target: the golden vectors on our own backends."""

import argparse
import sys
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from lion_core._files.container import own_header
from lion_core._files.replacing import check_output

from .._harness.check.hints import with_purposes
from .._harness.check.known import KnownFailures, complaint
from .._harness.check.outcome import Outcome
from .._harness.modes import MODES, Mode, workers
from .._harness.modes.workers import Results
from .._harness.vectors import SUFFIX, Vector, checksums, making, save, shipped
from .common import AGREES, COULD_NOT_RUN, DIFFERS, Progress, print_json, print_table
from .rule_text import parse_rule, rule_file

_TIMEOUT = 300.0
_FAILURES_SHOWN = 5  # For each mode.


def run(args: argparse.Namespace) -> int:
    every, device = every_vector(args), args.device or "cpu"
    usual = [vector for vector in every if vector.core or args.full or args.rule]
    vectors = chosen_vectors(every, args.vector) if args.vector else usual
    if args.list:
        _list(vectors, args.json)
        return AGREES
    if args.save:
        _save(vectors, args)
        _list(vectors, args.json)
        return AGREES
    modes = _chosen_modes(args, device)
    required = _required(args.require, modes)
    known = KnownFailures(args.known_failures or (), [x.name for x in every], MODES)
    timeout = timeout_of(args)

    print(f"Running {len(vectors)} of {len(every)} vectors on {device}", file=sys.stderr)
    with Progress("runs") as progress:
        results = workers.run(modes, vectors, device, args.identical, timeout, progress)
    for result in results:
        rules = [vector.rule._name for vector in vectors][: len(result.outcomes)]
        result.outcomes = with_purposes(known.mark(result.outcomes, result.mode.label), rules)
    stale = known.stale({result.mode.label: result.outcomes for result in results})

    code, message = verdict(results, required, stale)
    if args.json:
        fields = {"message": message, "device": device}
        modes_run = [_to_json(result) for result in results]
        print_json(code, {**fields, "ways": modes_run, "stale_known_failures": stale})
    else:
        _print_results(results)
        print("", *map(complaint, stale), message, sep="\n")
    return code


def _save(vectors: list[Vector], args: argparse.Namespace) -> None:
    folder, inputs = args.save, [rule_file(args.rule), args.known_failures]
    if (folder / checksums.NAME).exists() and not args.force:
        raise FileExistsError(
            f"{folder} holds vectors already, or another {checksums.NAME}: "
            "choose another folder, or give --force"
        )
    for name in (checksums.NAME, *(vector.name + SUFFIX for vector in vectors)):
        check_output(folder / name, inputs, _is_vector, args.force)
    folder.mkdir(parents=True, exist_ok=True)
    checksums.write(folder, [save(vector, folder) for vector in vectors])


def _is_vector(path: Path) -> bool:
    return own_header(path).get("kind") == "vector"


def every_vector(args: argparse.Namespace) -> list[Vector]:
    if args.rule is None:
        return shipped()
    rule = parse_rule(args.rule)
    return [*making.hard_inputs(rule), *making.dtypes(rule)]


def timeout_of(args: argparse.Namespace) -> float:
    timeout = _TIMEOUT if args.timeout is None else args.timeout
    if not timeout > 0:
        raise ValueError(f"--timeout must be greater than 0, got {timeout:g}")
    return timeout


def chosen_vectors(every: list[Vector], patterns: list[str]) -> list[Vector]:
    chosen: set[Vector] = set()
    for pattern in patterns:
        matches = {vector for vector in every if fnmatchcase(vector.name, pattern.lower())}
        if not matches:
            raise ValueError(f"--vector {pattern!r} matches no vector; --list --full shows them")
        chosen |= matches
    return [vector for vector in every if vector in chosen]


def _chosen_modes(args: argparse.Namespace, device: str) -> list[Mode]:
    modes = [mode for mode in MODES.values() if device in mode.devices]
    if args.backend:
        modes = [mode for mode in modes if mode.backend.name in args.backend]
    if not modes:
        raise ValueError(f"{', '.join(args.backend)} cannot run on {device}")
    for name in args.mode or ():
        if not any(name in (mode.name, mode.label) for mode in modes):
            labels = ", ".join(mode.label for mode in modes)
            raise ValueError(f"--mode {name!r} is none of those on {device}: {labels}")
    return [mode for mode in modes if not args.mode or {mode.name, mode.label} & set(args.mode)]


def _required(names: list[str] | None, modes: list[Mode]) -> set[str]:
    chosen = {mode.backend.name for mode in modes}
    if left_out := set(names or ()) - chosen:
        raise ValueError(f"--require names {', '.join(sorted(left_out))}, which is left out")
    return set() if names is None else set(names) or chosen


def verdict(results: list[Results], required: set[str], stale: list[str]) -> tuple[int, str]:
    outcomes = [outcome for result in results for outcome in result.outcomes]
    skipped = [result.mode for result in results if result.not_run]
    absent = [mode.label for mode in skipped if mode.backend.name in required]
    code, message = verdict_on(outcomes, absent, stale)
    if skipped and code == AGREES:
        message += f" {len(skipped)} of {len(results)} modes were not run."
    return code, message


def verdict_on(outcomes: list[Outcome], absent: list[str], stale: list[str]) -> tuple[int, str]:
    """`absent` is what was required, but not run."""
    if failures := sum(outcome.failed and not outcome.known for outcome in outcomes):
        return DIFFERS, f"FAILED: {failures} of {len(outcomes)} runs."
    if stale:
        return DIFFERS, "FAILED: the list of known failures is out of date."
    if any(outcome.status == "crashed" for outcome in outcomes):
        return COULD_NOT_RUN, "INCOMPLETE: a process was lost."
    if absent:
        return COULD_NOT_RUN, f"INCOMPLETE: required, but not run: {', '.join(absent)}."
    if all(outcome.status == "not run" for outcome in outcomes):
        return COULD_NOT_RUN, "INCOMPLETE: nothing was run."
    if not any(outcome.passed for outcome in outcomes):
        return COULD_NOT_RUN, "INCOMPLETE: nothing agreed, since every run is a known failure."
    return AGREES, f"Passed: {tally(outcomes)}."


def tally(outcomes: list[Outcome]) -> str:
    """Such as "31 identical, 2 close (0 sign flips, error 3e-16 of the distance travelled)"."""
    words = {"differs": "FAILED", "error": "FAILED", "crashed": "CRASHED"}
    counts = Counter(
        "known to fail" if x.known else words.get(x.status, x.status) for x in outcomes
    )
    parts = {word: f"{count} {word}" for word, count in counts.items()}
    if "close" in parts:
        flips, error = sum(x.flips for x in outcomes), max(x.error for x in outcomes)
        parts["close"] += f" ({flips} sign flips, error {error:.0e} of the distance travelled)"
    return ", ".join(parts[word] for word, _ in counts.most_common())


def _print_results(results: list[Results]) -> None:
    rows = [("Backend", "Version", "Mode", "Result")]
    for result in results:
        told = f"not run: {result.not_run}" if result.not_run else tally(result.outcomes)
        rows.append((result.mode.backend.name, result.version or "-", result.mode.name, told))
    print_table(rows)
    for result in results:
        print_failures(result.outcomes, f"\n{result.mode.label}")


def print_failures(outcomes: list[Outcome], heading: str) -> None:
    bad = [x for x in outcomes if (x.failed and not x.known) or x.status == "crashed"]
    if bad:
        print(heading, *bad[:_FAILURES_SHOWN], sep="\n  ")
    if more := bad[_FAILURES_SHOWN:]:
        print(f"  These fail too: {', '.join(outcome.vector for outcome in more)}")


def _to_json(result: Results) -> dict[str, Any]:
    return {
        "backend": result.mode.backend.name,
        "backend_version": result.version,
        "way": result.mode.name,
        "not_run": result.not_run,
        "outcomes": [outcome.to_json() for outcome in result.outcomes],
    }


def _list(vectors: list[Vector], as_json: bool) -> None:
    if as_json:
        listed = [{"name": x.name, "catches": x.catches, "core": x.core} for x in vectors]
        print_json(AGREES, {"vectors": listed})
    else:
        print_table([("Vector", "Catches"), *((x.name, x.catches) for x in vectors)])
