"""Print the code that computes, in another framework, what an optimizer does.

That framework need not be installed. A call is parsed and never evaluated, but its module is
imported. OPTIMIZER may also be a rule as the commands print it, or its .json file.

Our optimizers, the stock ones and transformers' Adafactor are read exactly. Any other is probed
with `identify`, which can miss a clip that the probes never reach. A mask or a second group that
spares vectors becomes `no_decay`, and a scheduler becomes `schedule`. A note names what is left
out, such as a step hook or a loss scale. What no rule can hold is refused by name. If torch's
groups differ in other ways, translate them one at a time.

Exit codes: 0 translated, 1 no rule reproduces it or a part is left out, 2 could not run.
"""

import argparse
import re
import sys
from contextlib import redirect_stdout
from typing import Any

from lion_porting.translate import FRAMEWORKS
from lion_porting.translate.source import NoEquivalent, read
from lion_porting.translate.translation import written

from .common import AGREES, DIFFERS, as_in_a_rule, print_error, print_json
from .rule_text import parse_rule, rule_file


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


def _is_rule(text: str) -> bool:
    """As the commands print one. Without `like=`, a bare `AdamW(...)` may be any library's."""
    is_printed = re.match(r"\s*((lion_core\.)?Partition[(.]|\w+\(.*\blike=)", text)
    return bool(is_printed or rule_file(text))


def run(args: argparse.Namespace) -> int:
    about = {"source": args.source, "to": args.to}
    try:
        with redirect_stdout(sys.stderr):
            source = read(parse_rule(args.source) if _is_rule(args.source) else args.source)
    except NoEquivalent as error:
        if args.json:
            nothing: dict[str, Any] = {"rule": None, "code": None, "stock_code": None, "lacks": {}}
            print_json(DIFFERS, {**about, **nothing, "notes": [str(error)]})
        else:
            print_error(f"lion-suite translate: {error}")
        return DIFFERS
    found, code = written(source, args.to), DIFFERS if source.left_out else AGREES
    if args.json:
        lacks = {
            name: {"source": as_in_a_rule(name, a), "stock": as_in_a_rule(name, b)}
            for name, (a, b) in found.lacks.items()
        }
        codes = {"rule": found.rule, "code": found.code, "stock_code": found.stock_code}
        print_json(code, {**about, **codes, "lacks": lacks, "notes": found.notes})
    else:
        print(found)
    for part in source.left_out:
        print_error(f"lion-suite translate: {part}")
    return code
