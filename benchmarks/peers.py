"""Run ours and other libraries in turns on GPT-2's shapes, and print speed and memory."""

import argparse
import sys

from lion_conformance._harness.modes import DEVICES

from . import report, running
from .cases import ACCELERATOR_CASES, CASES, level_with_peers


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("only", nargs="*", help='run the cases whose name holds one, as "jax Lion"')
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    parser.add_argument("--every-peer", action="store_true", help="show more than the fastest")
    options = parser.parse_args()

    known = CASES if options.device == "cpu" else ACCELERATOR_CASES
    cases = [case for case in known if any(part in str(case) for part in options.only or [""])]
    if not cases:
        parser.error("no case matches; they are: " + ", ".join(map(str, known)))
    results = running.run(cases, options.device)
    if options.device == "cpu":
        print(report.markdown(results, every_peer=options.every_peer))
    else:
        print(report.markdown(results, level_with_peers(cases), (), options.every_peer))
    return 2 if report.not_run(results) else 0


if __name__ == "__main__":
    sys.exit(main())
