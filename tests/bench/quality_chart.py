"""Draws the quality benchmark's training loss against rounds."""

import math
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from quality_runs import Arm, Figures

COLUMNS = 3
LINES = {
    "sequential": {"color": "#555555"},
    "guarded": {"color": "#0072b2"},
    "published": {"color": "#d55e00", "linestyle": (0, (3, 1))},
}
# Text stays text, which keeps the file small, and a fixed salt gives the same bytes for the same figures.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "mlctl", "font.size": 9}


def draw_panel(axes: Axes, task: str, arms: dict[Arm, list[Figures]]) -> None:
    for arm, runs in arms.items():
        curves = [run.curve for run in runs if run.curve]
        if len(curves) < len(runs):
            task += f"\n{arm.rule}: {len(runs) - len(curves)} of {len(runs)} diverged, not drawn"
        rounds, losses = np.mean(curves, axis=0).T if curves else ([], [])
        label = f"{arm.rule} rule, window {arm.window}" if arm.window else arm.rule
        axes.plot(rounds, losses, label=label, linewidth=1.3, **LINES[arm.rule])
    axes.set_title(task, fontsize="medium")
    axes.set_xlim(left=0)
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low > 10 else (1, 1.5, 2, 3, 4, 5, 7)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.tick_params(which="minor", left=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8e8e8")


def draw(panels: dict[str, dict[Arm, list[Figures]]], file: Path) -> None:
    """A panel for each task, in which an arm's line is the mean of its runs."""
    columns = min(COLUMNS, len(panels))
    rows = math.ceil(len(panels) / columns)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9, 0.7 + 2.4 * rows), layout="constrained")
        for index, (task, arms) in enumerate(panels.items(), 1):
            draw_panel(figure.add_subplot(rows, columns, index), task, arms)
        figure.legend(handles=figure.axes[0].lines, loc="outside upper center", ncols=len(LINES), frameon=False)
        figure.supxlabel(
            "Rounds. Every line takes the same steps, and a round is not a unit of time", fontsize="medium"
        )
        figure.supylabel("Training loss, smoothed", fontsize="medium")
        figure.savefig(file, metadata={"Date": None})
