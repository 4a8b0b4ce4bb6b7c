"""Find the first step and tensor where two recorded runs diverge, and the cause.

The verdict is one of these. The first two exit with 0, and the others with 1.

- `identical`: no weight or gradient differs.
- `rounding`: rounding and the drift from it explain the difference.
- `weights`: the first weights or the trained tensors differ, or the loop changed weights between
  steps.
- `gradients`: the data, the model, the loss or the backward pass differ, or the forward pass is
  random.
- `schedule`: the lr differs.
- `formula`: another setting differs, or one side's 16-bit steps are lost.
- `state`: the slots or counts differ when the common steps begin, as after a faulty resume.
- `buffers`: only running statistics differ, as with another BatchNorm momentum.
- `nonfinite`: the weights became NaN or infinite in both runs.
- `earlier`: the weights are over 1% apart when the common steps begin.

Tensors are paired by their first values, then by name, and then by their first gradients.

The model is judged module by module, from the sketches. A fault is a gap of over 10 times the noise
so far, and over 1e-5 in float32 or 1.6% in bfloat16. `--tolerance` replaces that least gap, and the
gradients' 1e-4. Without sketches, the gradients decide alone.

The optimizer is judged by replaying each run's own gradients through the reference, on 4,096
elements of each tensor. A rule with norms or axes is replayed on whole tensors, 2 million elements
in all. A side without a rule gets one fitted, if its trace begins at step 1 and the fault shows
within 16 steps. For Muon and Adafactor, that fit tries options but not numbers. Failing that,
updates are compared directly, and a note says so.

Clipping in one loop equals clipping in the other's optimizer, if the limit has at most three
significant digits in torch, or two elsewhere.
"""

import argparse
import math
import textwrap
from pathlib import Path
from typing import Any

from lion_core._util.lists import one_line
from lion_porting.diff import Report, compare, plot
from lion_porting.diff.gaps import percent
from lion_porting.diff.pairing import layer_of
from lion_porting.diff.report import shown
from lion_porting.mapping import explicit
from lion_porting.trace import Trace

from .common import AGREES, DIFFERS, LONGEST_TEXT, as_in_a_rule, print_json, print_table


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", type=Path, metavar="A", help="a trace's folder, such as the baseline")
    add("b", type=Path, metavar="B", help="the trace to hold against it")
    add("--identical", action="store_true", help="accept no difference, not even rounding")
    add("--mapping", type=Path, metavar="FILE", help="JSON that pairs A's tensors with B's")
    add(
        "--tolerance",
        type=float,
        metavar="GAP",
        help="the relative gap that counts as rounding, beside the noise that is measured",
    )
    add("--plot", type=Path, metavar="FILE", help="draw the gaps; needs the plot extra")
    add("--force", action="store_true", help="let --plot replace a file that it did not write")
    add("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    if args.tolerance is not None and not 0 <= args.tolerance < math.inf:
        raise ValueError(f"--tolerance must be finite and at least 0, got {args.tolerance}")
    if args.force and not args.plot:
        raise ValueError("--force goes with --plot")
    if args.plot:
        traces = [file for folder in (args.a, args.b) for file in folder.glob("*.safetensors")]
        plot.check(args.plot, [args.mapping, *traces], args.force)
    mapping = explicit.load(args.mapping) if args.mapping else None
    a, b = Trace(args.a), Trace(args.b)
    report = compare(a, b, mapping=mapping, tolerance=args.tolerance)
    agrees = report.verdict == "identical" or (report.verdict == "rounding" and not args.identical)
    code = AGREES if agrees else DIFFERS
    if args.plot:
        plot.draw(report, [f"A: {a.folder}    B: {b.folder}", _headline(report)], args.plot)
    if args.json:
        print_json(code, _fields(report))
    else:
        _print(report, a, b)
    return code


def _fields(report: Report) -> dict[str, Any]:
    found = report.finding
    step, tensor = (found.step, found.tensor) if found else report.first_difference or (None, None)
    settings = found.settings if found else ()
    return {
        "verdict": report.verdict,
        "step": step,
        "tensor": tensor,
        "side": found and found.side,
        "layer": found and found.layer,
        "part": found and found.part,
        "summary": found and found.summary,
        "message": found and found.message,
        "settings": [
            {"name": name, "a": as_in_a_rule(name, a), "b": as_in_a_rule(name, b)}
            for name, a, b, _ in settings
        ],
        "first_step": report.steps[0],
        "last_step": report.steps[-1],
        "drift": report.drift,
        "pairs": report.pairs,
        "notes": report.notes,
    }


def _headline(report: Report) -> str:
    finding, steps = report.finding, report.steps
    span = f"steps {steps[0]} to {steps[-1]}"
    if finding is None:
        outcome = "differ only by rounding" if report.first_difference else "are identical"
        return f"The runs {outcome} in {span}."
    if finding.cause == "earlier":
        return f"The runs diverge before step {finding.step}."
    return f"The runs diverge at step {finding.step}. Cause: {finding.summary}."


def _print(report: Report, a: Trace, b: Trace) -> None:
    print(one_line(_headline(report), LONGEST_TEXT), end="\n\n")
    print_table([(side, t.folder, t.start.optimizer) for side, t in (("A:", a), ("B:", b))])
    print()
    if finding := report.finding:
        print(_wrapped(finding.message))
        of_layer = (name for name in report.pairs if layer_of(name) == finding.layer)
        name = next(of_layer, "" if finding.part else finding.tensor or "")
        if (partners := report.pairs.get(name, ())) not in ((), (name,)):
            print(_wrapped(f"In B, {name!r} is {', '.join(map(repr, partners))}."))
        if finding.settings:
            print()
            rows = [(s.setting, shown(s.a), shown(s.b)) for s in finding.settings]
            print_table([("setting", "A", "B"), *rows])
    elif report.first_difference:
        step, tensor = report.first_difference
        print(f"The first difference is at step {step}, in {tensor!r}.")
    if report.drift:
        print(f"\nAfter step {report.steps[-1]}, the weights differ by {percent(report.drift)}.")
    for note in report.notes:
        print(_wrapped(f"Note: {note}"))


def _wrapped(text: str) -> str:
    return textwrap.fill(
        one_line(text, LONGEST_TEXT), 100, break_long_words=False, break_on_hyphens=False
    )
