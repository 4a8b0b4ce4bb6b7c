"""The results as Markdown tables and as a chart."""

import math
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from .cases import LIMIT, OURS, SCALING, TARGETS, Case
from .shapes import SHAPES

#: By case and by contender, what `measure.compare` returns.
Results = dict[Case, dict[str, dict[str, Any]]]


def markdown(results: Results) -> str:
    compared = {case: result for case, result in results.items() if case != SCALING}
    return "\n\n".join([_targets(results), _scaling(results), _everything(compared)])


def chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    titles = {
        Case("torch"): "PyTorch",
        Case("jax"): "JAX",
        Case("keras-graph"): "Keras, in a graph",
        Case("keras-xla"): "Keras, under XLA",
    }
    shown = [case for case in titles if case in results]
    heights = [len(results[case]) for case in shown]
    figure = Figure(figsize=(7.5, 1.2 + 0.36 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(shown), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for case, panel in zip(shown, panels, strict=True):
        times = sorted((_ms(result), name) for name, result in results[case].items())[::-1]
        colours = [{OURS: "#d9822b", LIMIT: "#444"}.get(name, "#a9b4c0") for _, name in times]
        bars = panel.barh([name for _, name in times], [ms for ms, _ in times], color=colours)
        panel.bar_label(bars, fmt="%.0f", padding=3)
        panel.set_title(titles[case], loc="left", fontsize=10, fontweight="bold")
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("ms per Lion step: GPT-2 small, float32, 2 threads")
    figure.savefig(path, dpi=110)


def _ms(result: dict[str, Any]) -> float:
    return 1e3 * median(result["times"])


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _figure(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"


def _targets(results: Results) -> str:
    rows = []
    for case, label, against, wanted in TARGETS:
        if case in results:
            ours = _ms(results[case][OURS])
            theirs = min(_ms(result) for name, result in results[case].items() if against(name))
            verdict = "met" if theirs / ours >= wanted else "**missed**"
            times = [_figure(ours), label, _figure(theirs)]
            rows.append([str(case), *times, f"{theirs / ours:.2f}x", f"{wanted:.2g}x", verdict])
    return _table(["Case", "Ours, ms", "Against", "ms", "Our speed", "Target", ""], rows)


def _scaling(results: Results) -> str:
    rows = []
    for model, result in results.get(SCALING, {}).items():
        shapes = SHAPES[model]
        ms, size = _ms(result), sum(map(math.prod, shapes))
        costs = [_figure(1e6 * ms / size), _figure(1e3 * ms / len(shapes))]
        rows.append([model, f"{size:,}", f"{len(shapes):,}", *costs])
    return _table(["Shapes", "Parameters", "Tensors", "ns per parameter", "µs per tensor"], rows)


def _everything(results: Results) -> str:
    rows = []
    for case, contenders in results.items():
        for name, result in contenders.items():
            low, middle, high = quantiles(result["times"], n=4)
            spread = f"{(high - low) / middle:.0%}"
            extra = "not measured" if result["extra"] is None else f"{result['extra'] / 1e6:.1f}"
            label = str(case) if name == OURS else ""
            rows.append(
                [label, name, _figure(_ms(result)), spread, f"{result['first']:.2f}", extra]
            )
    return _table(["Case", "Optimizer", "ms", "Spread", "First step, s", "Extra MB"], rows)
