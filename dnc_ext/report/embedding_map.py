"""t-SNE maps of the same images' features, before and after."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.linalg import orthogonal_procrustes
from scipy.spatial.distance import cdist
from sklearn.manifold import TSNE
from torch import Tensor

from dnc_ext.report.charts import INK

# Paul Tol's muted colours, which colour-blind readers can tell apart. Shapes serve grey print.
COLOURS = (
    *("#332288", "#88ccee", "#117733", "#ddcc77", "#cc6677"),
    *("#44aa99", "#882255", "#999933", "#aa4499", "#222222"),
)
SHAPES = "o", "s", "^", "D", "v", "P", "X", "<", ">", "*"
MAX_POINTS = 800
ITERATIONS = 500
BADGE_WIDTH = 0.12  # in the map's radius
COLLAPSED = 1e-5  # the spread of unit features below which a map would show rounding errors


@dataclass(frozen=True)
class Map:
    points: np.ndarray  # (n, 2), within the unit circle
    groups: np.ndarray  # (n,): each point's position in the legend
    purity: float | None  # the share whose nearest in the features is of their class; None if alike


def choose_images(labels: Tensor) -> tuple[list[int], np.ndarray]:
    """A fixed random choice of classes, and the positions of equally many images of each."""
    rng, numbers = np.random.default_rng(0), labels.numpy()
    classes = sorted(rng.permutation(np.unique(numbers))[: len(COLOURS)].tolist())
    members = [rng.permutation(np.flatnonzero(numbers == label)) for label in classes]
    return classes, np.concatenate([each[: MAX_POINTS // len(classes)] for each in members])


def embedding_maps(labels: Tensor, before: Tensor, after: Tensor) -> tuple[list[int], Map, Map]:
    """The classes shown, and both maps. The second is turned to face as the first does."""
    classes, positions = choose_images(labels)
    groups = np.searchsorted(classes, labels.numpy()[positions])
    first, second = (_map(features[positions], groups) for features in (before, after))
    turn, _ = orthogonal_procrustes(second.points, first.points)
    return classes, first, Map(second.points @ turn, groups, second.purity)


def _map(features: Tensor, groups: np.ndarray) -> Map:
    unit = F.normalize(features.cpu().double().nan_to_num(0, 0, 0))
    if (unit - unit.mean(0)).norm(dim=1).max() < COLLAPSED or unit.shape[1] < 2:
        return Map(np.zeros((len(unit), 2)), groups, None)
    nearest = (unit @ unit.T).fill_diagonal_(-torch.inf).argmax(1).numpy()
    perplexity = min(30, len(unit) / 4)
    tsne = TSNE(perplexity=perplexity, max_iter=ITERATIONS, angle=0.8, random_state=0)
    points = tsne.fit_transform(unit.numpy())
    points -= points.mean(0)
    points /= np.linalg.norm(points, axis=1).max()
    return Map(points, groups, float((groups[nearest] == groups).mean()))


def draw_map(axes: Axes, shown: Map) -> None:
    """A class is a colour, a shape and a number. Its name is left to the caller's legend."""
    free = np.full(len(shown.points), shown.purity is not None)  # to take a class's badge
    for group in np.unique(shown.groups).tolist():
        members = shown.groups == group
        _scatter(axes, shown.points[members], group, area=20)
        if len(places := shown.points[members & free]):
            # The class's most central point: its mean may lie among other classes.
            x, y = places[cdist(places, shown.points[members]).sum(1).argmin()]
            free &= np.linalg.norm(shown.points - (x, y), axis=1) > BADGE_WIDTH
            box = {"boxstyle": "circle,pad=0.22", "fc": "white", "ec": COLOURS[group], "lw": 1.3}
            axes.text(x, y, str(group + 1), ha="center", va="center", size=8, c=INK, bbox=box)
    axes.set_aspect("equal", "datalim")
    axes.set_axis_off()


def map_figure(shown: Map) -> Figure:
    figure = Figure((4.2, 3.6))
    draw_map(figure.add_subplot(), shown)
    return figure


def symbol_figure(group: int) -> Figure:
    """One class's symbol, for a legend whose names the browser sets."""
    figure = Figure((0.2, 0.2))
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1))
    _scatter(axes, np.zeros((1, 2)), group, area=80)
    axes.set_axis_off()
    return figure


def _scatter(axes: Axes, points: np.ndarray, group: int, area: float) -> None:
    area *= {"*": 1.9, "s": 0.8, "D": 0.7, "o": 0.9}.get(SHAPES[group], 1.15)  # equal to the eye
    x, y = points.T
    axes.scatter(x, y, area, COLOURS[group], marker=SHAPES[group], linewidths=0)
