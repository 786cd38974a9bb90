"""Results as a table, as JSON and as a plot."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pytk._bench.contest import OURS, Row, Suite, geometric_mean

Results = list[tuple[Suite, list[Row]]]
_JSON_VERSION = 1
_TICKS = (0.25, 0.5, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 3, 5, 10)
_WIN, _LOSS = "#2a7f62", "#c0504d"


def _label(row: Row) -> str:
    return ",".join(map(str, row.shape))


def table(suite: Suite, rows: list[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row.microseconds))
    cells = [[suite.axes, *(f"{name} us" for name in names), "ratio", "pytk TFLOPS"]]
    for row in rows:
        times = [f"{row.microseconds[name]:.1f}" if name in row.microseconds else "-" for name in names]
        rate = (
            f"{row.flops / row.microseconds[OURS] / 1e6:.0f}" if row.flops and suite.method != "host" else "-"
        )
        cells.append([_label(row), *times, f"{row.ratio:.3f}", rate])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)) for line in cells]
    summary = f"geometric mean {geometric_mean(rows):.3f}, worst {min(row.ratio for row in rows):.3f}"
    return "\n".join([f"{suite.name}: {suite.title}", *lines, summary, ""])


def write_json(path: Path, machine: dict[str, str], results: Results) -> None:
    suites = {
        suite.name: {
            "title": suite.title,
            "geometric_mean": geometric_mean(rows),
            "rows": [{**asdict(row), "ratio": row.ratio} for row in rows],
        }
        for suite, rows in results
    }
    path.write_text(json.dumps({"version": _JSON_VERSION, **machine, "suites": suites}, indent=1))


def _draw_ratios(axes: Any, results: Results) -> None:
    """A line for each suite: a dot for each shape, and a bar at the geometric mean."""
    for line, (_, rows) in enumerate(results):
        ratios, mean = [row.ratio for row in rows], geometric_mean(rows)
        colours = [_WIN if ratio >= 1 else _LOSS for ratio in ratios]
        axes.scatter(ratios, [line] * len(rows), s=14, c=colours, alpha=0.65, linewidths=0)
        axes.scatter(mean, line, s=90, c="black", marker="|")
        axes.text(1.01, line, f"{mean:.2f}", va="center", fontsize=8, transform=axes.get_yaxis_transform())
    axes.set_xscale("log")
    axes.axvline(1, color="black", linewidth=0.8)
    ticks = [tick for tick in _TICKS if axes.get_xlim()[0] <= tick <= axes.get_xlim()[1]]
    axes.set_xticks(ticks, map(str, ticks), fontsize=8)
    axes.set_yticks(range(len(results)), [suite.name for suite, _ in results], fontsize=8)
    axes.minorticks_off()
    axes.grid(color="0.92")
    axes.set(ylim=(len(results) - 0.3, -0.7), axisbelow=True)
    axes.set_xlabel(
        "The fastest peer's time over pytk's. Each dot is a shape, and red ones are losses.", fontsize=9
    )


def _draw_sweep(axes: Any, suite: Suite, rows: list[Row]) -> None:
    for name in rows[0].microseconds:
        times = [row.microseconds[name] for row in rows]
        # A legend hides labels that start with an underscore.
        axes.loglog([row.shape[0] for row in rows], times, ".-", label=name.lstrip("_"))
    axes.set(xlabel="M", ylabel="microseconds")
    axes.set_title(f"{suite.name}: N = K = 4096", fontsize=10)
    axes.legend(fontsize=8)


def write_plot(path: Path, card: str, results: Results) -> None:
    """Needs matplotlib."""
    from matplotlib.figure import Figure

    sweeps = [(suite, rows) for suite, rows in results if suite.name == "sweep"]
    heights = [0.19 * len(results) + 0.9, *[2.6] * len(sweeps)]
    figure = Figure(figsize=(8.5, sum(heights)), layout="constrained")
    figure.suptitle(card, fontsize=10)
    panels = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    _draw_ratios(panels[0], results)
    for panel, sweep in zip(panels[1:], sweeps, strict=True):
        _draw_sweep(panel, *sweep)
    figure.savefig(path, dpi=100)
