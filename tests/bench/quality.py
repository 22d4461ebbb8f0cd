"""Compares the final validation loss of speculative training with that of sequential training, and counts its rounds.

It is long. Finished runs are kept in the user's cache, so it goes on where it was stopped, for as long as the programs
and the tasks stay the same.
"""

import argparse
import math
import re
import statistics
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from quality_runs import SEQUENTIAL, Arm, Figures, Run, Trainer
from quality_tasks import TASKS
from service import print_heading

SEEDS = 5
ALLOWED_EXCESS = 0.02
# DreamPropeller's best speed-up, at this window.
USUAL_WINDOW, PUBLISHED_BEST = 7, 4.7
AIM, AIM_OVER_PUBLISHED = 6, 2
WIDEST_SEARCHED = 31
GUARDED, PUBLISHED = Arm("guarded", USUAL_WINDOW), Arm("published", USUAL_WINDOW)
GUARDED_ARMS = (GUARDED, Arm("guarded", 15), Arm("guarded", 31), Arm("guarded"))
# Stands for the published rule at windows 2, 3, 4… up to the first that costs too much loss.
SEARCH = Arm("published")
CHARTED = (SEQUENTIAL, GUARDED, PUBLISHED)


@dataclass(frozen=True)
class Cell:
    """One arm on one task, with the same seeds in both lists."""

    runs: list[Figures]
    sequential: list[Figures]

    def steps_a_round(self) -> float:
        return statistics.fmean(run.steps / run.rounds for run in self.runs)

    def wasted(self) -> float:
        return 1 - sum(run.steps for run in self.runs) / sum(run.gradients for run in self.runs)

    def loss(self) -> float:
        return statistics.fmean(run.val_loss for run in self.runs)

    def excess(self) -> float:
        return self.loss() / self._sequential_loss() - 1

    def standard_error(self) -> float:
        """Of `excess`, from the differences between runs of one seed."""
        differences = [run.val_loss - other.val_loss for run, other in zip(self.runs, self.sequential, strict=True)]
        return statistics.stdev(differences) / math.sqrt(len(differences)) / self._sequential_loss()

    def is_safe(self) -> bool:
        return self.excess() <= ALLOWED_EXCESS

    def describe_excess(self) -> str:
        if diverged := sum(math.isinf(run.val_loss) for run in self.runs):
            return f"{diverged} of {len(self.runs)} diverged"
        return f"{self.excess():+.2%}" + (f" ± {self.standard_error():.2%}" if len(self.runs) > 1 else "")

    def _sequential_loss(self) -> float:
        return statistics.fmean(run.val_loss for run in self.sequential)


# An arm's cells, by task.
Cells = dict[str, Cell]


def measure(trainer: Trainer, arms: list[Arm], tasks: list[str], seeds: int) -> dict[Arm, Cells]:
    arms = list(dict.fromkeys([SEQUENTIAL, *arms]))
    figures = trainer.figures([Run(task, arm, seed) for task in tasks for seed in range(seeds) for arm in arms])

    def runs(task: str, arm: Arm) -> list[Figures]:
        return [figures[Run(task, arm, seed)] for seed in range(seeds)]

    if diverged := [task for task in tasks if any(math.isinf(run.val_loss) for run in runs(task, SEQUENTIAL))]:
        sys.exit(f"bench: sequential training diverged on {', '.join(diverged)}, so there is nothing to compare with")
    return {arm: {task: Cell(runs(task, arm), runs(task, SEQUENTIAL)) for task in tasks} for arm in arms}


def search_published(trainer: Trainer, tasks: list[str], seeds: int) -> dict[Arm, Cells]:
    results = {}
    for window in range(2, WIDEST_SEARCHED + 1):
        arm = Arm("published", window)
        results[arm] = measure(trainer, [arm], tasks, seeds)[arm]
        if misses(results[arm]):
            break
    return results


def misses(cells: Cells) -> list[str]:
    return [f"{task} ({cell.describe_excess()})" for task, cell in cells.items() if not cell.is_safe()]


def mean_steps_a_round(cells: Iterable[Cell]) -> float:
    return statistics.geometric_mean(cell.steps_a_round() for cell in cells)


def print_tasks(results: dict[Arm, Cells]) -> None:
    row = "{:<22}{:>15}{:>10}{:>12}{:>24}  {}".format
    for task in results[SEQUENTIAL]:
        title = f"{task}, held out" if TASKS[task].held_out else task
        print(row(title, "steps a round", "wasted", "val_loss", "against sequential", "").rstrip())
        for arm, cells in results.items():
            cell = cells[task]
            figures = f"{cell.steps_a_round():.2f}", f"{cell.wasted():.0%}", f"{cell.loss():.4f}"
            excess = "" if arm == SEQUENTIAL else cell.describe_excess()
            print(row(f"  {arm}", *figures, excess, "" if cell.is_safe() else "too high").rstrip())
        print()


def print_means(results: dict[Arm, Cells]) -> None:
    row = "{:<22}{:>15}{:>10}{:>12}   {}".format
    print("Steps a round, in geometric mean")
    print(row("", "all tasks", "tuned on", "held out", "highest loss"))
    for arm, cells in results.items():
        if arm == SEQUENTIAL:
            continue
        parts = ([cell for task, cell in cells.items() if TASKS[task].held_out == held] for held in (False, True))
        means = (f"{mean_steps_a_round(group):.2f}" if group else "-" for group in (cells.values(), *parts))
        worst = max(cells, key=lambda task: cells[task].excess())
        print(row(f"  {arm}", *means, f"{worst}: {cells[worst].describe_excess()}"))
    print()


def judge_loss(results: dict[Arm, Cells]) -> str:
    if missed := [f"{arm} on {miss}" for arm in GUARDED_ARMS for miss in misses(results.get(arm, {}))]:
        return f"MISSED by {', '.join(missed)}"
    if absent := [str(arm) for arm in GUARDED_ARMS if arm not in results]:
        return f"not judged without {', '.join(absent)}"
    return "met"


def judge_steps(results: dict[Arm, Cells]) -> str:
    if GUARDED not in results:
        return f"not judged without {GUARDED}"
    steps = mean_steps_a_round(results[GUARDED].values())
    if missed := misses(results[GUARDED]):
        return f"MISSED: {steps:.2f}, but the loss is too high on {', '.join(missed)}"
    if steps < PUBLISHED_BEST:
        return f"MISSED: {steps:.2f}"
    return f"met: {steps:.2f}, which {'reaches' if steps >= AIM else 'is short of'} the aim of {AIM}"


def judge_against_published(results: dict[Arm, Cells], searched: list[Arm]) -> str:
    if not searched or GUARDED not in results:
        return f"not judged without both {GUARDED} and {SEARCH}"
    safe = [arm for arm in searched if not misses(results[arm])]
    # A window of 1 is sequential training.
    window, theirs = (safe[-1].window, mean_steps_a_round(results[safe[-1]].values())) if safe else (1, 1.0)
    ours, too_high = mean_steps_a_round(results[GUARDED].values()), bool(misses(results[GUARDED]))
    missed = misses(results[searched[-1]])
    return (
        f"{'met' if ours >= AIM_OVER_PUBLISHED * theirs and not too_high else 'MISSED'}: {GUARDED} takes "
        f"{ours / theirs:.2f} times as many{', at too high a loss' if too_high else ''}\n"
        f"   The widest safe window of the published rule is {window}, with {theirs:.2f} steps a round. "
        + (f"At {searched[-1].window} it misses on {', '.join(missed)}" if missed else "No wider one was tried")
    )


def print_verdicts(results: dict[Arm, Cells], searched: list[Arm]) -> None:
    print(f"1. The default rule ends at most {ALLOWED_EXCESS:.0%} above sequential loss, on every task and window")
    print(f"   {judge_loss(results)}")
    print(f"2. At that loss and a window of {USUAL_WINDOW}, it takes at least {PUBLISHED_BEST} steps a round")
    print(f"   {judge_steps(results)}")
    print(
        f"3. It takes {AIM_OVER_PUBLISHED} times the steps a round of the published rule, where that too holds the loss"
    )
    print(f"   {judge_against_published(results, searched)}")


def parse_arm(text: str) -> Arm:
    if text == str(SEQUENTIAL):
        return SEQUENTIAL
    if not (match := re.fullmatch(r"(guarded|published)(?:-([1-9]\d*))?", text)):
        raise argparse.ArgumentTypeError(f"'{text}' is none of sequential, guarded[-WINDOW] and published[-WINDOW]")
    return Arm(match[1], int(match[2]) if match[2] else None)


def parse_arguments() -> argparse.Namespace:
    arms = [*GUARDED_ARMS, SEARCH, PUBLISHED]
    parser = argparse.ArgumentParser(prog="./dev bench quality", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="default: all")
    parser.add_argument("--seeds", type=int, default=SEEDS, help="how many (default: %(default)s)")
    parser.add_argument(
        "--arms",
        nargs="+",
        type=parse_arm,
        default=arms,
        metavar="RULE[-WINDOW]",
        help="what to compare with sequential training. With no window, guarded chooses its own, and published tries "
        f"2, 3, 4... until the loss is too high (default: {' '.join(map(str, arms))})",
    )
    parser.add_argument(
        "--chart", type=Path, metavar="FILE.svg", help=f"draw loss against rounds, which adds {GUARDED} and {PUBLISHED}"
    )
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("--seeds must be above zero")
    if args.chart and not (args.chart.suffix in (".svg", ".png") and args.chart.parent.is_dir()):
        parser.error("--chart must name a .svg or .png file in a folder that exists")
    return args


def main() -> None:
    args = parse_arguments()
    tasks = [task for task in TASKS if task in args.tasks]
    arms = [arm for arm in args.arms if arm != SEARCH] + list(CHARTED if args.chart else ())
    try:
        with Trainer() as trainer:
            results = measure(trainer, arms, tasks, args.seeds)
            searched = search_published(trainer, tasks, args.seeds) if SEARCH in args.arms else {}
    except KeyboardInterrupt:
        sys.exit("bench: stopped. The finished runs are kept, and the same command goes on from them.")
    results |= searched
    order = sorted(results, key=lambda arm: (arm != SEQUENTIAL, arm.rule, arm.window or math.inf))
    results = {arm: results[arm] for arm in order}

    print_heading(
        f"Means of {args.seeds} seeds, ± the standard error of the paired differences. `guarded` has no window set.\n"
        "Wasted is the share of gradients that became no step. Steps a round is not a speed-up."
    )
    print_tasks(results)
    print_means(results)
    if len(tasks) < len(TASKS) or args.seeds < SEEDS:
        print(f"PROVISIONAL: the targets are for all {len(TASKS)} tasks and {SEEDS} seeds")
    print_verdicts(results, list(searched))
    if args.chart:
        import quality_chart  # Matplotlib is slow to import.

        panels = {task: {arm: results[arm][task].runs for arm in CHARTED} for task in tasks}
        quality_chart.draw(panels, args.chart)


if __name__ == "__main__":
    main()
