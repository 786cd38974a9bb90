"""Fits the constants of kernels/binding/cost.cpp to files from sweep_configs.py. It needs SciPy and no GPU.

    python tools/fit_cost_model.py e4m3.json block.json --write

Times are fitted first, and then the planner's choices. Give it a few hundred shapes of every kind.
"""

import argparse
import ctypes
import json
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from pytk._build.files import BUILTIN_UNIT
from pytk._build.toolchain import require_nvcc

KERNELS = Path(__file__).resolve().parent.parent / "kernels"
COST = KERNELS / "binding/cost.cpp"
CONSTANT = re.compile(r"^constexpr double (\w+) = ([\d.e+-]+);", re.MULTILINE)
# A sweep times only the likeliest candidates. The rest count as this much slower than the best, so that a
# fit gains nothing by choosing them.
UNTIMED = 1.05


def build_probe(source: str) -> ctypes.CDLL:
    addresses = ", ".join(f"&pytk::{name}" for name, _ in CONSTANT.findall(source))
    tunable = CONSTANT.sub(r"double \1 = \2;", source) + f"double* const tunable[] = {{{addresses}}};\n"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tunable_cost.cpp").write_text(tunable)
        includes = [f"-I{path}" for path in (folder, KERNELS, COST.parent, require_nvcc().include)]
        sources = [str(Path(__file__).with_name("cost_probe.cpp")), str(COST.with_name("planner.cpp"))]
        library = f"{folder}/probe.so"
        subprocess.run(
            ["g++", "-std=c++20", "-O2", "-shared", "-fPIC", *includes, *sources, "-o", library], check=True
        )
        probe = ctypes.CDLL(library)
    probe.name_of.restype = ctypes.c_char_p
    probe.use_unit(ctypes.CDLL(str(BUILTIN_UNIT)).pytk_unit)
    return probe


class Timings:
    """Every candidate of every shape, in one row. All times are logarithms."""

    def __init__(self, probe: ctypes.CDLL, files: list[Path]) -> None:
        self.probe = probe
        times: list[float] = []
        starts = []
        for sweep in (json.loads(path.read_text()) for path in files):
            rate = ctypes.c_double(4.8e6 if "H200" in sweep["card"] else 3.35e6)
            for shape, timed in sweep["microseconds"].items():
                starts.append(len(times))
                end = probe.add_workload(sweep["kind"].encode(), *[*map(int, shape.split(",")), 0][:4], rate)
                times += [timed.get(probe.name_of(i).decode(), np.inf) for i in range(len(times), end)]
        self.starts = np.array(starts)
        self.shape_of = np.searchsorted(starts, range(len(times)), side="right") - 1
        timed, best = np.isfinite(times), self.least(np.log(times))
        if not np.isfinite(best).all():
            raise SystemExit("a shape has no timing of any kernel that is built now; sweep again")
        self.times = np.where(timed, np.log(times), best + np.log(UNTIMED))
        self.loss = self.times - best
        # Candidates near the best matter most.
        self.weights = timed * np.exp(-4 * self.loss)

    def least(self, values: np.ndarray) -> np.ndarray:
        return np.minimum.reduceat(values, self.starts)[self.shape_of]

    def mean(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values * weights, self.starts) / np.add.reduceat(weights, self.starts)

    def predict(self, constants: np.ndarray) -> np.ndarray:
        predicted = np.empty(len(self.times))
        self.probe.predict_all(constants.ctypes, predicted.ctypes)
        return np.log(predicted)

    def choice_loss(self, predicted: np.ndarray, softness: float) -> np.ndarray:
        return self.mean(self.loss, np.exp((self.least(predicted) - predicted) / softness))

    def summary(self, constants: np.ndarray) -> str:
        loss = self.choice_loss(self.predict(constants), 1e-9)
        mean, worst = np.exp(-loss.mean()), np.exp(-loss.max())
        return f"best time over chosen: geometric mean {mean:.3f}, worst {worst:.2f}"


def fit(timings: Timings, start: np.ndarray) -> np.ndarray:
    def residuals(change: np.ndarray, choice_weight: float) -> np.ndarray:
        predicted = timings.predict(start * np.exp(change))
        error = predicted - timings.times
        # An error that all of a shape's candidates share changes no choice.
        error -= 0.75 * timings.mean(error, timings.weights)[timings.shape_of]
        choices = choice_weight * np.sqrt(1e-3 + timings.choice_loss(predicted, 0.012))
        return np.concatenate([0.7 * error * np.sqrt(timings.weights), choices, 0.15 * change])

    change = np.zeros(len(start))
    for choice_weight in (0, 1.5):
        change = least_squares(residuals, change, args=(choice_weight,), max_nfev=30).x
    return np.array([float(f"{value:.3g}") for value in start * np.exp(change)])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sweeps", nargs="+", type=Path)
    parser.add_argument("--write", action="store_true", help="put the fitted constants into cost.cpp")
    arguments = parser.parse_args()
    source = COST.read_text()
    timings = Timings(build_probe(source), arguments.sweeps)
    start = np.array([float(value) for _, value in CONSTANT.findall(source)])
    print(f"{len(timings.starts)} shapes\nbefore: {timings.summary(start)}", flush=True)
    fitted = fit(timings, start)
    print(f"after:  {timings.summary(fitted)}")
    if arguments.write:
        values = iter(fitted)
        COST.write_text(
            CONSTANT.sub(lambda found: f"constexpr double {found[1]} = {next(values):g};", source)
        )


if __name__ == "__main__":
    main()
