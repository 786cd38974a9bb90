"""Fits the wgmma family's cost model to timings from sweep_configs.py. It needs SciPy and no GPU.

    python tools/fit_cost_model.py --write

It fits to tools/timings/fit.jsonl, times first and then the planner's choices, and judges the result on
held_out.jsonl. Build again after --write.
"""

import argparse
import re
from collections import Counter
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares
from timed_calls import TIMINGS, read_timings, short_name

import pytk._C as _C

COST = Path(__file__).resolve().parent.parent / "kernels/binding/families/wgmma_cost.h"
CONSTANT = re.compile(r"^  double (\w+) = ([\d.e+-]+);", re.MULTILINE)
# A sweep times only the likeliest candidates. The rest count as this much slower than the best, so that a
# fit gains nothing by choosing them. Only so many are kept, since the others are never close.
UNTIMED, MOST_UNTIMED = 1.08, 40


class Timings:
    """Every candidate of every shape, in one row. All times are logarithms."""

    def __init__(self, path: Path) -> None:
        self.shapes: list[tuple[list[_C._Config], float]] = []  # the configs, and the card's memory rate
        times: list[float] = []
        lines = list(read_timings(path))
        swept = {(t.card, t.day, t.kind, name.split()[0]) for t in lines for name in t.microseconds}
        for timed in lines:
            found = {short_name(config): config for config in timed.configs() if config.family == "wgmma"}
            names = [name for name in found if name in timed.microseconds]
            if not names:
                raise SystemExit(f"{timed.shape} has no timing of a kernel that is built now; sweep again")
            # Nothing is known of a kernel that came after the sweep.
            others = [name for name in found if (timed.card, timed.day, timed.kind, name.split()[0]) in swept]
            names += [name for name in others if name not in names][:MOST_UNTIMED]
            times += [timed.microseconds.get(name, np.inf) for name in names]
            self.shapes.append(([found[name] for name in names], timed.bytes_per_us))
        # The card with fewer shapes should not be outvoted, and nor should grouped GEMMs.
        classes = [(timed.card, timed.shape.count(",")) for timed in lines]
        sizes = Counter(classes)
        self.importance = np.sqrt([max(sizes.values()) / sizes[each] for each in classes])
        counts = [len(configs) for configs, _ in self.shapes]
        self.starts, self.shape_of = np.cumsum([0, *counts[:-1]]), np.repeat(range(len(counts)), counts)
        self.is_timed, best = np.isfinite(times), self.least(np.log(times))
        self.times = np.where(self.is_timed, np.log(times), best + np.log(UNTIMED))
        self.loss = self.times - best

    def least(self, values: np.ndarray) -> np.ndarray:
        return np.minimum.reduceat(values, self.starts)[self.shape_of]

    def mean(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values * weights, self.starts) / np.add.reduceat(weights, self.starts)

    def predict(self, constants: np.ndarray) -> np.ndarray:
        values = constants.tolist()
        return np.log(np.concatenate([_C._predict_microseconds(c, values, rate) for c, rate in self.shapes]))

    def weights(self, predicted: np.ndarray) -> np.ndarray:
        """Candidates matter most if they are near the best, or are predicted to be."""
        weights = self.is_timed * np.exp(-15 * np.minimum(self.loss, predicted - self.least(predicted)))
        # A shape with many near ties should not outvote the others.
        return weights * np.sqrt(2 / np.add.reduceat(weights, self.starts))[self.shape_of]

    def of_choice(self, values: np.ndarray, predicted: np.ndarray, softness: float) -> np.ndarray:
        """For each shape, the value of the candidate that is predicted best, or a mean of those near it."""
        return self.mean(values, np.exp((self.least(predicted) - predicted) / softness))

    def summary(self, constants: np.ndarray) -> str:
        loss = self.of_choice(self.loss, self.predict(constants), 1e-9)
        mean, worst = np.exp(-loss.mean()), np.exp(-loss.max())
        return f"best time over chosen on {len(loss)} shapes: geometric mean {mean:.3f}, worst {worst:.3f}"


def fit(timings: Timings, start: np.ndarray) -> np.ndarray:
    # One large loss is worse than several small ones.
    penalty = timings.loss + 12 * timings.loss**2

    def residuals(change: np.ndarray, weights: np.ndarray, choice_weight: float) -> np.ndarray:
        predicted = timings.predict(start * np.exp(change))
        error = predicted - timings.times
        # An error that all of a shape's candidates share changes no choice.
        error -= 0.8 * timings.mean(error, weights)[timings.shape_of]
        choices = choice_weight * np.sqrt(2e-3 + timings.of_choice(penalty, predicted, 0.008))
        error *= 0.7 * np.sqrt(weights * timings.importance[timings.shape_of])
        return np.concatenate([error, choices * np.sqrt(timings.importance), 0.05 * change])

    change = np.zeros(len(start))
    for choice_weight in (0, 0.3):
        weights = timings.weights(timings.predict(start * np.exp(change)))
        change = least_squares(residuals, change, args=(weights, choice_weight), max_nfev=25, ftol=1e-4).x
    return np.array([float(f"{value:.3g}") for value in start * np.exp(change)])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--timings", type=Path, default=TIMINGS, help="the folder of the two files")
    parser.add_argument("--write", action="store_true", help="put the fitted constants into wgmma_cost.h")
    arguments = parser.parse_args()
    source = COST.read_text()
    timings = Timings(arguments.timings / "fit.jsonl")
    start = np.array([float(value) for _, value in CONSTANT.findall(source)])
    print(f"before:   {timings.summary(start)}", flush=True)
    fitted = fit(timings, start)
    print(f"after:    {timings.summary(fitted)}")
    print(f"held out: {Timings(arguments.timings / 'held_out.jsonl').summary(fitted)}")
    if arguments.write:
        values = iter(fitted)
        COST.write_text(CONSTANT.sub(lambda found: f"  double {found[1]} = {next(values):g};", source))


if __name__ == "__main__":
    main()
