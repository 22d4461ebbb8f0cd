"""How a step is timed, which is the same for mlctl and for what it is compared with."""

import itertools
import statistics
from collections.abc import Sequence

WARMUP_STEPS = 6
STRETCHES = 5


def stretch_steps(seconds: float, step_seconds: float) -> int:
    """The steps of one stretch, if all of them together are to take about `seconds`."""
    return max(1, int(seconds / STRETCHES / step_seconds))


def total_steps(stretch: int) -> int:
    return WARMUP_STEPS + STRETCHES * stretch


def median_step_seconds(step_ends: Sequence[float], stretch: int) -> float:
    """The seconds a step of the median stretch, given the time at which each step of a run ended."""
    if len(step_ends) != total_steps(stretch):
        raise ValueError(f"expected the times of {total_steps(stretch)} steps, but got {len(step_ends)}")
    bounds = step_ends[WARMUP_STEPS - 1 :: stretch]
    return statistics.median(end - start for start, end in itertools.pairwise(bounds)) / stretch
