"""A picture of a scene beside its map, with a legend that gives each class's share."""

import io
import warnings

import numpy as np
from matplotlib.figure import Figure

from dnc_ext.inference.maps.cover import Cover
from dnc_ext.report.charts import styled

PANEL_INCHES, LEGEND_INCHES, ROW_INCHES, DPI = 5.5, 3.2, 0.28, 150
NO_DATA = 228, 231, 235, 255  # grey, since a desert or a cloud is white
MOST_CLASSES, NAME_LETTERS = 40, 32  # in the legend


def cover_png(cover: Cover, picture: np.ndarray, known: np.ndarray, title: str) -> bytes:
    """`picture` is the scene as RGB, and `known` (H, W) where it has data, both reduced."""
    height, width = cover.down.edges[-1], cover.across.edges[-1]
    rows, columns = (
        axis.owners((np.arange(count) + 0.5) * axis.edges[-1] / count)
        for axis, count in zip((cover.down, cover.across), known.shape, strict=True)
    )
    labels, colours = np.where(known, cover.labels[np.ix_(rows, columns)], -1), cover.legend.rgb
    shares = np.array([*cover.shares().values()])
    shown = np.argsort(-shares, kind="stable")[:MOST_CLASSES]
    names = [_shortened(cover.classes[label]) for label in shown]
    tall = max(PANEL_INCHES * min(height / width, 1.5), ROW_INCHES * len(shown)) + 0.5
    with styled(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the GeoTIFF has the names whole
        figure = Figure((2 * PANEL_INCHES + LEGEND_INCHES, tall), dpi=DPI)
        ratios = PANEL_INCHES, PANEL_INCHES, LEGEND_INCHES / 3
        left, right, legend = figure.subplots(1, 3, width_ratios=ratios)
        panels = (left, picture, known, title), (right, colours[labels], labels >= 0, "Classes")
        for axes, image, has_data, heading in panels:
            gaps = np.where(has_data[..., None], 0, NO_DATA).astype(np.uint8)
            for layer in image, gaps:
                axes.imshow(layer, extent=(0, width, height, 0), interpolation="nearest")
            axes.set_title(_shortened(heading), parse_math=False)
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set_visible(True)
        legend.scatter([0] * len(shown), range(len(shown)), 160, colours[shown] / 255, marker="s")
        for row, (name, share) in enumerate(zip(names, shares[shown], strict=True)):
            legend.text(0.2, row, f"{name}  {share:.1%}", va="center", parse_math=False)
        legend.set(xlim=(-0.15, 1), ylim=((tall - 0.5) / ROW_INCHES - 0.5, -0.5))
        legend.set_axis_off()
        figure.savefig(file := io.BytesIO(), format="png", bbox_inches="tight")
    return file.getvalue()


def _shortened(name: str) -> str:
    name = name.encode(errors="replace").decode()
    return name if len(name) <= NAME_LETTERS else f"{name[: NAME_LETTERS - 1]}…"
