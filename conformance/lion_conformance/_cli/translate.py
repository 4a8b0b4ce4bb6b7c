"""Print the code that computes, in another framework, what an optimizer does.

Exit codes: 0 translated, 1 none of our rules reproduces it, 2 could not run.
"""

import argparse
import sys
from contextlib import redirect_stdout
from typing import Any

from .._translate import FRAMEWORKS, translate
from .._translate.source import NoEquivalent
from .common import AGREES, DIFFERS, as_in_a_rule, print_json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="OPTIMIZER",
        help="a MODULE:NAME, or a call with literals, such as 'torch.optim.AdamW(lr=3e-4)'",
    )
    parser.add_argument(
        "--to", required=True, choices=FRAMEWORKS, help="the framework to write for"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    about = {"source": args.source, "to": args.to}
    try:
        with redirect_stdout(sys.stderr):
            found = translate(args.source, args.to)
    except NoEquivalent as error:
        if args.json:
            nothing: dict[str, Any] = {"rule": None, "code": None, "stock_code": None, "lacks": {}}
            print_json(DIFFERS, {**about, **nothing, "notes": [str(error)]})
        else:
            print(f"lion-suite translate: {error}", file=sys.stderr)
        return DIFFERS
    if args.json:
        lacks = {
            name: {"source": as_in_a_rule(name, a), "stock": as_in_a_rule(name, b)}
            for name, (a, b) in found.lacks.items()
        }
        codes = {"rule": found.rule, "code": found.code, "stock_code": found.stock_code}
        print_json(AGREES, {**about, **codes, "lacks": lacks, "notes": found.notes})
    else:
        print(found)
    return AGREES
