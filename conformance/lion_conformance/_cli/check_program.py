"""`lion-suite check --command` and `--results`: the vectors on an optimizer in any language."""

import argparse
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .._harness.check.hints import with_purposes
from .._harness.check.known import KnownFailures, complaint
from .._harness.check.outcome import Outcome
from .._harness.check.program import judge_program, words_of
from .._harness.check.results import judge_results
from .._harness.vectors import SUFFIX, Vector
from .check_backends import chosen_vectors, every_vector, print_failures, timeout_of, verdict_on
from .common import Progress, print_json

_REMARKS_SHOWN = 10


def run(args: argparse.Namespace) -> int:
    if args.require:
        raise ValueError("with --command or --results, --require takes no names")
    every = every_vector(args)
    vectors = chosen_vectors(every, args.vector) if args.vector else every
    known = KnownFailures(args.known_failures or (), [x.name for x in every])
    judge: Callable[[Vector], Outcome]
    if args.results is None:
        judge = partial(
            judge_program, words_of(args.program), timeout=timeout_of(args), close=args.close
        )
    else:
        judge = _from_folder(args.results, vectors, args.close)

    outcomes: list[Outcome] = []
    with Progress("vectors") as progress:
        for vector in vectors:
            if outcomes and outcomes[-1].status == "crashed":
                break
            outcomes.append(judge(vector))
            progress(len(outcomes), len(vectors))
    outcomes = with_purposes(known.mark(outcomes), [x.rule._name for x in vectors[: len(outcomes)]])
    stale = known.stale({"": outcomes})

    skipped = sum(x.status == "not run" for x in outcomes)
    absent = (
        [f"{skipped} of {len(vectors)} vectors"] if skipped and args.require is not None else []
    )
    code, message = verdict_on(outcomes, absent, stale)
    if args.json:
        results = [outcome.to_json() for outcome in outcomes]
        print_json(code, {"message": message, "outcomes": results, "stale_known_failures": stale})
        return code
    print_failures(outcomes, "Failures")
    remarked = (x for x in outcomes if x.detail and (x.passed or x.status == "not run"))
    remarks = Counter(f"{x.status}: {x.detail}" for x in remarked)
    for remark, count in remarks.most_common(_REMARKS_SHOWN):
        print(count, remark)
    print(*map(complaint, stale), message, sep="\n")
    return code


def _from_folder(folder: Path, vectors: list[Vector], close: bool) -> Callable[[Vector], Outcome]:
    if not folder.is_dir():
        raise ValueError(f"--results takes a folder, and {folder} is none")
    paths = {vector: folder / f"{vector.name}{SUFFIX}" for vector in vectors}
    if not any(path.exists() for path in paths.values()):
        raise ValueError(f"{folder} holds no result, such as {paths[vectors[0]].name}")
    return lambda vector: judge_results(paths[vector], vector, close=close)
