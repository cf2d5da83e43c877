"""The pages' charts. Each is a phone's width, and holds no text of the user's."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

INK, MUTED, BEFORE, AFTER = "#1c2430", "#566171", "#c3c9d2", "#0b62a4"
FLAGGED = "#b84a00"
INCHES = 4.2, 2.5
MAX_LOSSES, LOSS_MEANS = 1000, 50  # points of the faint line and of the bold one
LEAST_WINDOW = 5  # steps in a mean

Scores = Mapping[str, Mapping[str, float]]  # "mean" and "ci95_images", for "1-shot" and so on


def styled() -> AbstractContextManager[None]:
    """The page's look, whatever the user's matplotlibrc says."""
    ours = {
        "axes.edgecolor": BEFORE,
        "axes.labelcolor": MUTED,
        "axes.spines.right": False,
        "axes.spines.top": False,
        "figure.constrained_layout.use": True,
        "font.size": 9.5,
        "legend.frameon": False,
        "svg.hashsalt": "dnc_ext",  # the same run gives the same page
        "text.color": INK,
        "xtick.color": BEFORE,
        "xtick.labelcolor": MUTED,
        "ytick.color": BEFORE,
        "ytick.labelcolor": MUTED,
    }
    return matplotlib.style.context(["default", ours])


def accuracy_chart(source: Scores, adapted: Scores, ways: int) -> Figure:
    figure, axes = _blank()
    rows = np.arange(len(source))
    for title, scores, colour, shift in (
        ("Before", source, BEFORE, -0.19),
        ("After", adapted, AFTER, 0.19),
    ):
        means, errors = (
            [scores[shots][key] for shots in source] for key in ("mean", "ci95_images")
        )
        bars = {"ecolor": INK, "elinewidth": 1, "capsize": 2.5}
        axes.barh(rows + shift, means, 0.34, xerr=errors, color=colour, label=title, error_kw=bars)
    axes.axvline(100 / ways, color=INK, linewidth=0.8, linestyle=":", label="Chance")
    axes.set_yticks(rows, list(source))
    axes.set(xlim=(0, 100), xlabel=f"{ways}-way accuracy, %")
    axes.invert_yaxis()
    _legend(axes)
    return figure


def loss_chart(losses: Sequence[float]) -> Figure:
    """Of at least one step. A loss that is not finite leaves a gap."""
    figure, axes = _blank()
    values = np.asarray(losses, np.float64)
    values[~np.isfinite(values)] = np.nan
    fine, coarse = -(-len(values) // MAX_LOSSES), max(len(values) // LOSS_MEANS, LEAST_WINDOW)
    if len(values) < 4 * coarse:
        axes.plot(*_means(values, 1), "o-", color=AFTER, markersize=4, label="Each step")
    else:
        for window, colour, width in (fine, BEFORE, 1), (coarse, AFTER, 2):
            label = "Each step" if window == 1 else f"Mean of {window:,} steps"
            axes.plot(*_means(values, window), color=colour, linewidth=width, label=label)
    axes.set(xlim=(0, len(values) + 1), xlabel="Step", ylabel="Loss")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    _legend(axes)
    return figure


def scores_chart(scores: np.ndarray, limit: float | None) -> Figure:
    """How many images have each score. Those past any `limit` stand out."""
    figure, axes = _blank()
    bins = np.histogram_bin_edges(scores, 40).tolist()
    past = scores > (np.inf if limit is None else limit)
    axes.hist([scores[~past], scores[past]], bins, stacked=True, color=[BEFORE, FLAGGED])
    if limit is not None:
        axes.axvline(limit, color=INK, linewidth=0.8, linestyle=":", label="Limit")
        _legend(axes)
    axes.set(xlabel="Score", ylabel="Images")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def _means(values: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray]:
    """The middle step and the mean of each window."""
    starts = np.arange(0, len(values), window)
    counts = np.diff(starts, append=len(values))
    return starts + (counts + 1) / 2, np.add.reduceat(values, starts) / counts


def _blank() -> tuple[Figure, Axes]:
    figure = Figure(INCHES)
    return figure, figure.add_subplot()


def _legend(axes: Axes) -> None:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0, columnspacing=1)
