"""Runs suites, showing progress and saving as it goes."""

import importlib.util
import sys
from pathlib import Path

import torch

import pytk
from pytk._bench.contest import Suite, run_row
from pytk._bench.report import Results, table, write_json, write_plot
from pytk._timing import winners


def run_suites(suites: list[Suite], folder: Path, rounds: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    machine = {
        "card": torch.cuda.get_device_name(),
        "torch": str(torch.__version__),
        "pytk": pytk.__version__,
    }
    print(", ".join(f"{key} {value}" for key, value in machine.items()))
    print("A ratio is the fastest peer's time over pytk's.\n", flush=True)
    torch.manual_seed(0)
    winners.ignore()
    results: Results = []
    done, total = 0, sum(len(suite.shapes) for suite in suites)
    for suite in suites:
        rows = []
        for shape in suite.shapes:
            done += 1
            progress = f"[{done}/{total}] {suite.name} {shape}"
            print(progress, end="\x1b[K\r" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)
            rows.append(run_row(suite, shape, rounds))
            torch.cuda.empty_cache()  # a finished graph's memory serves nothing else until this
        results.append((suite, rows))
        if sys.stderr.isatty():
            print(end="\x1b[K", file=sys.stderr, flush=True)
        print(table(suite, rows), flush=True)
        write_json(folder / "results.json", machine, results)
    print(f"wrote {folder / 'results.json'}")
    if importlib.util.find_spec("matplotlib") is None:
        print("drew no plot: that needs `pip install matplotlib`")
        return
    write_plot(folder / "results.png", machine["card"], results)
    print(f"wrote {folder / 'results.png'}")
