"""The picture of a comparison: how far apart the runs are, by step and tensor."""

import io
import re
import textwrap
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from lion_core._files.replacing import check_output, write_whole
from lion_core._util.extras import require
from lion_core._util.lists import one_line

from .report import Report

_LOWEST = 1e-9
_MAX_ROWS = 48
_MAX_LABEL = 44
_TITLE_WIDTH = 130
_MARK = "#059669"
#: From `_LOWEST` to 1. Rounding is blue, and what is more than that turns warm.
_COLOURS = ((0, "#eff6ff"), (0.42, "#93c5fd"), (0.56, "#fde68a"), (0.78, "#ea580c"), (1, "#450a0a"))
#: In a plot's metadata, with the checksum of the rest: a plot that was edited is no longer ours.
_STAMP = "lion-suite diff {:08x}"
_STAMP_FIELDS = {"png": "Software", "svg": "Creator", "pdf": "Creator"}
_MAX_BYTES = 2**26


def check(path: Path, inputs: Iterable[Path | None], force: bool) -> None:
    """Refuse before the long work what would fail after it."""
    require("--plot", "plot", "matplotlib")
    from matplotlib.backend_bases import FigureCanvasBase

    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"--plot needs a file that ends in .png, .svg or .pdf, got {path}")
    if not path.parent.is_dir():
        raise ValueError(f"--plot: the folder {path.parent} does not exist")
    check_output(path, inputs, _is_stamped, force)


def _is_stamped(path: Path) -> bool:
    picture = path.read_bytes() if path.stat().st_size < _MAX_BYTES else b""
    found = re.search(rb"lion-suite diff [0-9a-f]{8}", picture)
    return found is not None and _stamped(_with(picture, found[0], 0)) == picture


def _stamped(picture: bytes) -> bytes:
    return _with(picture, _STAMP.format(0).encode(), zlib.crc32(picture))


def _with(picture: bytes, old: bytes, checksum: int) -> bytes:
    """With another stamp. In a PNG the CRC of its chunk follows it."""
    stamps = [old, _STAMP.format(checksum).encode()]
    if picture.startswith(b"\x89PNG"):
        stamps = [x + zlib.crc32(b"tEXtSoftware\0" + x).to_bytes(4) for x in stamps]
    return picture.replace(stamps[0], stamps[1], 1)


def draw(report: Report, title: list[str], path: Path) -> None:
    import matplotlib
    from matplotlib.colors import LinearSegmentedColormap, LogNorm
    from matplotlib.figure import Figure

    curves, rows = report.curves, _rows(report)
    edges = np.arange(curves.weights.shape[1] + 1) * curves.width + curves.steps.start - 0.5
    edges[-1] = curves.steps.stop - 0.5
    ramp = LinearSegmentedColormap.from_list("gaps", _COLOURS)
    colours = ramp.with_extremes(under="white", bad="#d4d4d8")
    height = max(1.2, 0.22 * len(rows))
    # Names and paths are text, whatever signs they hold.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9}):
        figure = Figure(figsize=(12, height + 3), layout="constrained")
        grid = figure.subplots(2, 2, sharex=True, sharey="row", height_ratios=(1.8, height))
        tables = {"Gradients": curves.gradients, "Weights, after the step": curves.weights}
        for (above, below), (name, table) in zip(grid.T, tables.items(), strict=True):
            _draw_range(above, name, edges, table)
            shown = np.where(table[rows] == 0, _LOWEST / 2, np.maximum(table[rows], _LOWEST))
            places = np.arange(len(rows) + 1) - 0.5
            mesh = below.pcolormesh(edges, places, shown, cmap=colours, norm=LogNorm(_LOWEST, 1))
            below.set_xlabel(
                "step" if curves.width == 1 else f"step (largest of each {curves.width})"
            )
            below.xaxis.get_major_locator().set_params(integer=True)
            _mark(report, above, below, [curves.names[row] for row in rows])
        grid[0, 0].set_ylabel("relative gap")
        grid[0, 0].legend(frameon=False, fontsize=8)
        grid[1, 0].set_yticks(range(len(rows)), [_short(curves.names[row]) for row in rows])
        grid[1, 0].invert_yaxis()
        if len(rows) < len(curves.names):
            grid[1, 0].set_ylabel(f"the {len(rows)} of {len(curves.names)} tensors furthest apart")
        bar = figure.colorbar(mesh, ax=grid[1, :], extend="min", format="%.0e", pad=0.01)
        bar.set_label("relative gap\n(white: identical)")
        # matplotlib's own wrapping would read the title as mathematics after all.
        lines = [textwrap.fill(one_line(line), _TITLE_WIDTH) for line in title]
        figure.suptitle("\n".join(lines), fontsize=11)
        picture, kind = io.BytesIO(), path.suffix[1:].lower()
        stamp = {_STAMP_FIELDS[kind]: _STAMP.format(0)} if kind in _STAMP_FIELDS else None
        figure.savefig(picture, format=kind, dpi=130, metadata=stamp)
    write_whole(path, lambda partial: partial.write_bytes(_stamped(picture.getvalue())))


def _draw_range(axes: Any, name: str, edges: np.ndarray, table: np.ndarray) -> None:
    middles, table = (edges[1:] + edges[:-1]) / 2, np.maximum(table, _LOWEST)
    style = {"marker": "." if len(middles) <= 60 else None, "linewidth": 1.3}
    for label, pick, colour in (("worst", np.fmax, "#9d174d"), ("best", np.fmin, "#a1a1aa")):
        line = pick.reduce(table, axis=0, initial=np.nan)
        axes.plot(middles, line, color=colour, label=f"{label} tensor", **style)
    axes.set(title=name, yscale="log", ylim=(_LOWEST / 3, 4), xlim=(edges[0], edges[-1]))
    axes.set_yticks(
        [_LOWEST, 1e-6, 1e-3, 1], ["\N{LESS-THAN OR EQUAL TO}1e-9", "1e-6", "1e-3", "1"]
    )
    axes.minorticks_off()
    axes.grid(alpha=0.3)


def _mark(report: Report, above: Any, below: Any, names: list[str]) -> None:
    if (finding := report.finding) is None or finding.step not in report.steps:
        return
    above.axvline(finding.step, color=_MARK, linestyle="--", linewidth=1.2)
    if finding.tensor in names:
        style = {"markerfacecolor": _MARK, "markeredgecolor": "white", "clip_on": False}
        below.plot(finding.step, names.index(finding.tensor), "o", markersize=8, **style)


def _rows(report: Report) -> list[int]:
    """In the model's order. Of too many, those that are furthest apart, and the one to blame."""
    curves = report.curves
    sizes = np.nansum(np.log(np.maximum(curves.weights, _LOWEST)), axis=1)
    if report.finding and report.finding.tensor in curves.names:
        sizes[curves.names.index(report.finding.tensor)] = np.inf
    return sorted(np.argsort(-sizes, kind="stable")[:_MAX_ROWS].tolist())


def _short(name: str) -> str:
    name = one_line(name)
    return name if len(name) <= _MAX_LABEL else f"\N{HORIZONTAL ELLIPSIS}{name[1 - _MAX_LABEL :]}"
