"""Fits the wgmma family's cost model to files from sweep_configs.py. It needs SciPy and no GPU.

    python tools/fit_cost_model.py e4m3.json block.json --write

Times are fitted first, and then the planner's choices. Give it a few hundred shapes of every kind.
"""

import argparse
import json
import re
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares
from sweep_configs import config_name, modelled_call

import pytk._C as _C

COST = Path(__file__).resolve().parent.parent / "kernels/binding/families/wgmma_cost.h"
CONSTANT = re.compile(r"^  double (\w+) = ([\d.e+-]+);", re.MULTILINE)
# A sweep times only the likeliest candidates. The rest count as this much slower than the best, so that a
# fit gains nothing by choosing them.
UNTIMED = 1.05


class Timings:
    """Every candidate of every shape, in one row. All times are logarithms."""

    def __init__(self, files: list[Path]) -> None:
        self.sweeps: list[
            tuple[list[_C._Config], float]
        ] = []  # each one's configs and its card's memory rate
        times: list[float] = []
        starts = []
        for sweep in (json.loads(path.read_text()) for path in files):
            self.sweeps.append((configs := [], 4.8e6 if "H200" in sweep["card"] else 3.35e6))
            for shape, timed in sweep["microseconds"].items():
                call = _C._CheckedGemm(modelled_call(sweep["kind"], *map(int, shape.split(","))))
                found = [config for config in call.configs() if config.family == "wgmma"]
                starts.append(len(times))
                times += [timed.get(config_name(config), np.inf) for config in found]
                configs += found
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
        predicted = [
            _C._predict_microseconds(configs, constants.tolist(), rate) for configs, rate in self.sweeps
        ]
        return np.log(np.concatenate(predicted))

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
    parser.add_argument("--write", action="store_true", help="put the fitted constants into wgmma_cost.h")
    arguments = parser.parse_args()
    source = COST.read_text()
    timings = Timings(arguments.sweeps)
    start = np.array([float(value) for _, value in CONSTANT.findall(source)])
    print(f"{len(timings.starts)} shapes\nbefore: {timings.summary(start)}", flush=True)
    fitted = fit(timings, start)
    print(f"after:  {timings.summary(fitted)}")
    if arguments.write:
        values = iter(fitted)
        COST.write_text(CONSTANT.sub(lambda found: f"  double {found[1]} = {next(values):g};", source))


if __name__ == "__main__":
    main()
