"""Check and summarise a vector, a snapshot, a trace or one of its files, or a rule in JSON."""

import argparse
import math
from pathlib import Path
from typing import Any

from lion_core._util.lists import shortened
from lion_porting.inspect import summarise

from .common import AGREES, print_json, print_table

_LISTED_TENSORS = 40


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH", help="a file, or a trace's folder")
    parser.add_argument("--json", action="store_true", help="print all of the summary as JSON")


def run(args: argparse.Namespace) -> int:
    fields = summarise(args.path)
    rules = fields.pop("rules", [])
    if args.json:
        print_json(AGREES, {**fields, "rules": rules})
        return AGREES
    tensors = fields.pop("tensors", [])
    rows = [
        (f"{k.replace('_', ' ')}:", _shown(v)) for k, v in fields.items() if v not in (None, [])
    ]
    rows += [("rule:", text) for text in shortened([repr(rule) for rule in rules])]
    if tensors:
        elements = sum(math.prod(tensor["shape"]) for tensor in tensors)
        rows.append(("tensors:", f"{len(tensors)}, with {elements:,} elements"))
    print_table(rows)
    if tensors:
        print()
        listed = [(t["name"], tuple(t["shape"]), t["dtype"]) for t in tensors[:_LISTED_TENSORS]]
        print_table([("name", "shape", "dtype"), *listed])
    if len(tensors) > _LISTED_TENSORS:
        print(f"and {len(tensors) - _LISTED_TENSORS} more, which --json lists")
    return AGREES


def _shown(value: Any) -> str:
    return ", ".join(shortened(list(map(str, value)))) if isinstance(value, list) else str(value)
