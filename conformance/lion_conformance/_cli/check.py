"""Run the golden vectors on our backends or any program, or hold an optimizer to a rule.

Without a target, each installed backend runs in a process of its own. On a CPU, its parameters and
slots must be identical in every execution mode:

- numpy: `reference`
- torch: `per-tensor`, `foreach`, `fused` on a CPU or `triton` on CUDA, `drop-in`
- tensorflow: `eager`, `graph`, `xla`, `functional`, `drop-in`
- jax: `eager`, `jit`, `step`, `drop-in`
- keras-jax and keras-torch, on a CPU only: `jit` and `eager`, as `fit` steps on each

A `drop-in` mode is held to that library's dialect, and fails if stock takes the step. A target is
tested as `lion_conformance.assert_conforms` does it, but in a process of its own.

The file of known failures has one vector a line, and `#` comments. An entry such as
`jax/jit:lion-subnormals` covers one mode.

Exit codes: 0 something agrees and all else is a known failure; 1 a value differs, an optimizer
raised an error, or a known failure passes; 2 it could not run, a process crashed or timed out, or
nothing agreed.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._harness.modes import BACKENDS, DEVICES
from . import check_backends, check_program, check_target

_FOR_BACKENDS = ("backend", "mode", "device", "list", "save")
_FOR_VECTORS = ("full", "vector", "require", "timeout")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", nargs="?", metavar="MODULE:NAME", help="an optimizer, such as optax:lion")
    add("--identical", action="store_true", help="accept nothing that is only close")
    add("--known-failures", type=Path, metavar="FILE", help="the vectors that are expected to fail")
    add("--json", action="store_true", help="print the results as JSON")
    add(
        "--rule",
        help="a name, a call such as \"AdamW(like='keras')\", or a .json file. For MODULE:NAME, by "
        "default the rule with its name. Alone: make vectors of this rule, and run those",
    )

    add = parser.add_argument_group("for an optimizer in any language").add_argument
    about = "run PROGRAM VECTOR RESULT for each vector, and check what it writes to RESULT"
    add("--command", dest="program", metavar="PROGRAM", help=about)
    add("--results", type=Path, metavar="FOLDER", help="check results that were written before")
    add("--close", action="store_true", help="accept what rounding explains, not only identical")

    add = parser.add_argument_group("for our own backends").add_argument
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("--full", action="store_true", help="run all vectors, not only the core set")
    add("--backend", **several, choices=list(BACKENDS), help="run only these")
    add("--mode", "--way", **several, help="run only these, such as fused or jax/jit")
    add("--vector", **several, metavar="PATTERN", help="run those that match, such as 'lion-*'")
    add(
        "--require",
        nargs="*",
        action="extend",
        choices=list(BACKENDS),
        help="fail unless these backends run; without names, unless all the chosen ones do",
    )
    add("--device", choices=DEVICES, help="by default cpu. On the others, close is enough")
    add("--timeout", type=float, metavar="SECONDS", help="for one vector; by default 300")
    add("--list", action="store_true", help="show the vectors and what they catch; run nothing")
    add("--save", type=Path, metavar="FOLDER", help="write the vectors there; run nothing")
    add("--force", action="store_true", help="let --save replace files that it did not write")


def run(args: argparse.Namespace) -> int:
    if args.force and not args.save:
        raise ValueError("--force goes with --save")
    sources = {"MODULE:NAME": args.target, "--command": args.program, "--results": args.results}
    given = [name for name, value in sources.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"{given[1]} does not go with {given[0]}")
    if not given:
        _refuse(args, ["close"], "our own backends")
        return check_backends.run(args)
    if args.target is not None:
        _refuse(args, [*_FOR_BACKENDS, *_FOR_VECTORS, "close"], given[0])
        return check_target.run(args)
    _refuse(args, _FOR_BACKENDS, given[0])
    _refuse(args, ["close"] * args.identical, "--identical")
    return check_program.run(args)


def _refuse(args: argparse.Namespace, names: Sequence[str], other: str) -> None:
    for name in names:
        if (value := getattr(args, name)) is not None and value is not False:
            raise ValueError(f"--{name} does not go with {other}")
