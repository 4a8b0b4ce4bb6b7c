"""Probe an optimizer as a black box, and name the rule that reproduces it.

It runs the optimizer on three small tensors, fits each built-in rule to the steps, and confirms the
best on fresh gradients. That takes up to about 10 CPU-seconds. Where two settings compute the same,
as L2 and decoupled decay do in plain SGD, it gives the usual one and calls it undetermined.

It does not identify schedules, Muon, Adafactor, Prodigy, Schedule-Free, AdEMAMix's warm-ups or your
own rules. Nor does it see what an optimizer does only to other names, to larger shapes, or after 50
steps. 16-bit slots blur the fit. The search is local, so finding no rule does not prove none fits.

Exit codes: 0 a rule does, 1 none does, 2 could not run.
"""

import argparse
import sys
from contextlib import redirect_stdout

from lion_porting.identify import examine

from .._common.targets.text import optimizer_from
from .common import AGREES, DIFFERS, Progress, print_json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="OPTIMIZER",
        help="a MODULE:NAME such as optax:lion, or a call such as 'optax.lion(1e-4, b2=0.98)'",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    # Whatever the target prints must not end up inside our JSON.
    with redirect_stdout(sys.stderr), Progress("stages") as progress:
        found = examine(optimizer_from(args.target), progress)
    code = DIFFERS if found.rule is None else AGREES
    if args.json:
        print_json(code, {"target": args.target, **vars(found)})
    else:
        print(found)
    return code
