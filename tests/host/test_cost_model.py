"""Replays the committed timings: how close is the planner's choice to the fastest candidate?"""

import statistics

import pytest
from timed_calls import TIMINGS, read_timings, short_name

FIT, HELD_OUT = (list(read_timings(TIMINGS / f"{name}.jsonl")) for name in ("fit", "held_out"))
# The earlier sweeps lack some of today's kernels.
LAST_DAY = max(timed.day for timed in FIT)
LAST_SWEEP = [timed for timed in FIT if timed.day == LAST_DAY]


def share_of_best(timed):
    """A choice that was not timed counts as the slowest that was."""
    names = [short_name(config) for config in timed.configs()]
    times = [timed.microseconds[name] for name in names if name in timed.microseconds]
    return min(times) / timed.microseconds.get(names[0], max(times))


def assert_near_the_best(timings, worst):
    shares = sorted(map(share_of_best, timings))
    assert statistics.geometric_mean(shares) >= 0.985
    assert shares[len(shares) // 20] >= 0.93 and shares[0] >= worst


def test_the_choice_is_near_the_best_on_the_last_sweep_in_the_fit():
    """Unlike the held-out shapes, these include grouped GEMMs and the rarer formats."""
    assert_near_the_best(LAST_SWEEP, worst=0.8)


def test_no_held_out_shape_is_in_the_fit():
    assert len(HELD_OUT) >= 200
    assert not {(t.kind, t.shape) for t in FIT} & {(t.kind, t.shape) for t in HELD_OUT}


@pytest.mark.parametrize("card", sorted({timed.card for timed in HELD_OUT}))
def test_the_choice_is_near_the_best_on_shapes_outside_the_fit(card):
    assert_near_the_best([timed for timed in HELD_OUT if timed.card == card], worst=0.87)


def test_the_timings_are_of_todays_kernels():
    """When this fails, sweep and fit again; docs/design.md says how."""
    for timed in HELD_OUT[::5] + LAST_SWEEP[::15]:
        assert timed.microseconds.keys() <= {short_name(config) for config in timed.configs()}
