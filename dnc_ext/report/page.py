"""Fills the page's template."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import Tensor, nn

from dnc_ext import __version__
from dnc_ext.data import ImageSet
from dnc_ext.report.atoms import atoms_of, compare_atoms
from dnc_ext.report.charts import accuracy_chart, loss_chart, styled
from dnc_ext.report.embedding_map import embedding_maps, map_figure, symbol_figure
from dnc_ext.report.inline import figure_uri
from dnc_ext.report.neighbors import neighborhoods


def report_page(
    result: Mapping[str, Any],
    model: nn.Module,
    images: ImageSet,
    *,
    source_features: Tensor,
    adapted_features: Tensor,
    source_atoms: Mapping[str, Tensor],
) -> str:
    """The page of a run, as text that always encodes to UTF-8.

    `result` is the content of result.json, and `model` is the adapted one, not merged. The features
    are (N, d) for the N labeled `images`, on any device. `source_atoms` is `atoms_of(model)` from
    before the training.
    """
    accuracy, losses = result["accuracy"], result["training"]["losses"]
    shown, *maps = embedding_maps(images.require_labels(), source_features, adapted_features)
    with styled():
        charts = {
            "accuracy": accuracy_chart(
                accuracy["source"], accuracy["adapted"], result["evaluation"]["ways"]
            ),
            **({"loss": loss_chart(losses)} if losses else {}),
        }
        drawn = {
            "charts": {name: figure_uri(chart) for name, chart in charts.items()},
            "maps": [(each, figure_uri(map_figure(each))) for each in maps],
            "legend": [
                (images.classes[label], figure_uri(symbol_figure(group)))
                for group, label in enumerate(shown)
            ],
        }
    templates = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["last_part"] = lambda path: Path(path).name or path
    page = templates.get_template("page.html").render(
        result=result,
        **drawn,
        layers=compare_atoms(source_atoms, atoms_of(model)),
        neighbors=neighborhoods(images, source_features, adapted_features),
        version=__version__,
    )
    return page.encode(errors="backslashreplace").decode()  # a file's name may not be Unicode
