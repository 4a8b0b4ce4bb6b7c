"""`lion-suite check MODULE:NAME`: someone's optimizer against a rule."""

import argparse
import sys
from contextlib import redirect_stdout

from lion_core import Rule

from .._common.targets.text import resolve
from .._harness.check.conforms import examine
from .common import AGREES, DIFFERS, Progress, print_json
from .rule_text import parse_rule, rule_named


def run(args: argparse.Namespace) -> int:
    rule = None if args.rule is None else parse_rule(args.rule)
    # Whatever the target prints must not end up inside our JSON.
    with redirect_stdout(sys.stderr), Progress("vectors") as progress:
        target = resolve(args.target)
        rule = rule or _namesake(args.target)
        report = examine(target, rule, args.identical, args.known_failures or (), progress)
    code = AGREES if report._agrees else DIFFERS
    if args.json:
        print_json(
            code,
            {
                "target": args.target,
                "rule": rule,
                "outcomes": [outcome.to_json() for outcome in report._outcomes],
                "stale_known_failures": report._stale,
            },
        )
    else:
        print(report)
    return code


def _namesake(spec: str) -> Rule:
    kind = rule_named(spec.replace(":", ".").rpartition(".")[2])
    if kind is None:
        raise ValueError(f"say which rule {spec} should follow, such as --rule 'Lion(lr=1e-4)'")
    return kind()
