"""Results as a table, as JSON and as a plot."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pytk._bench.contest import OURS, Row, Suite, geometric_mean

Results = list[tuple[Suite, list[Row]]]
_JSON_VERSION = 1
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


def _draw_ratios(axes: Any, suite: Suite, rows: list[Row]) -> None:
    ratios = [row.ratio for row in rows]
    bars = axes.barh(range(len(rows)), ratios, color=[_WIN if ratio >= 1 else _LOSS for ratio in ratios])
    axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.set_yticks(range(len(rows)), [_label(row) for row in rows], fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0, 1.15 * max(*ratios, 1)), ylim=(max(len(rows), 4) - 0.4, -0.6))
    axes.set_title(f"{suite.name}: {geometric_mean(rows):.2f}", fontsize=10)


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

    columns = min(4, len(results))
    lines = -(-len(results) // columns)
    figure = Figure(figsize=(max(6, 3.6 * columns), 2.3 * lines + 0.4), layout="constrained")
    figure.suptitle(f"The peer's time over pytk's, on {card}")
    for index, (suite, rows) in enumerate(results):
        draw = _draw_sweep if suite.name == "sweep" else _draw_ratios
        draw(figure.add_subplot(lines, columns, index + 1), suite, rows)
    figure.savefig(path, dpi=100)
