"""Fills the pages' templates. Each is text that always encodes to UTF-8."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import Tensor, nn

from dnc_ext import __version__
from dnc_ext.adapt.surgery import atoms_of
from dnc_ext.data import ImageSet
from dnc_ext.inference.unusual import Ranking
from dnc_ext.models import input_spec_of
from dnc_ext.report.atoms import compare_atoms
from dnc_ext.report.charts import accuracy_chart, loss_chart, scores_chart, styled
from dnc_ext.report.embedding_map import embedding_maps, map_figure, symbol_figure
from dnc_ext.report.heat import case_of
from dnc_ext.report.inline import Photo, figure_uri, photo_of
from dnc_ext.report.neighbors import neighborhoods

MAX_MATRIX, MAX_SUSPECTS, MAX_UNUSUAL = 24, 24, 30
SHEET_SIZE = 256  # pixels


def report_page(
    result: Mapping[str, Any],
    model: nn.Module,
    images: ImageSet,
    *,
    source_features: Tensor,
    adapted_features: Tensor,
    source_atoms: Mapping[str, Tensor],
) -> str:
    """The page of a run.

    `result` is the content of result.json, and `model` is the adapted one, not merged. The features
    are (N, d) for the N labeled `images`, on any device. `source_atoms` is `atoms_of(model)` from
    before the training.
    """
    accuracy, losses = result["accuracy"], result["training"]["losses"]
    shown, *maps = embedding_maps(images.labeling.indices, source_features, adapted_features)
    with styled():
        ways = result["evaluation"]["ways"]
        charts = {"accuracy": accuracy_chart(accuracy["source"], accuracy["adapted"], ways)}
        if losses:
            charts["loss"] = loss_chart(losses)
        drawn = {
            "charts": {name: figure_uri(chart) for name, chart in charts.items()},
            "maps": [(each, figure_uri(map_figure(each))) for each in maps],
            "legend": [
                (images.classes[label], figure_uri(symbol_figure(group)))
                for group, label in enumerate(shown)
            ],
        }
    check = result.get("check") and result["check"]["adapted"]
    return _rendered(
        "page.html",
        result=result,
        reading=input_spec_of(model).described(),
        **drawn,
        **_shown_of(check, images),
        layers=compare_atoms(source_atoms, atoms_of(model)),
        neighbors=neighborhoods(images, source_features, adapted_features),
    )


def check_page(check: Mapping[str, Any], support: ImageSet | None, subject: str) -> str:
    """`check` has the fields of a `Check` of `support`, if those images are at hand, and `subject`
    names its labels.
    """
    return _rendered("check.html", subject=subject, **_shown_of(check, support))


def contact_sheet(
    images: ImageSet, table: str, classes: Sequence[str], multi_label: bool = False
) -> str:
    """The images that `table` lists, in its order, and the `classes` that have a label so far."""
    photos = [photo_of(images, position, size=SHEET_SIZE) for position in range(len(images))]
    return _rendered("sheet.html", photos=photos, table=table, classes=classes, several=multi_label)


def unusual_page(ranking: Ranking, subject: str, table: str, has_good: bool) -> str:
    """The most unusual images of the folder `subject`, of which `table` lists all."""
    with styled():
        chart = figure_uri(scores_chart(ranking.scores.numpy(), ranking.limit))
    cases = [case_of(ranking, rank) for rank in range(min(len(ranking), MAX_UNUSUAL))]
    shown = {"subject": subject, "table": table, "has_good": has_good}
    return _rendered("unusual.html", ranking=ranking, chart=chart, cases=cases, **shown)


def _shown_of(check: Mapping[str, Any] | None, images: ImageSet | None) -> dict[str, Any]:
    if not check:
        return {"check": None, "suspects": []}
    positions = {name: position for position, name in enumerate(images.names if images else ())}

    def photo(file: str, label: str) -> Photo:
        return photo_of(images, positions[file], label) if images else Photo(file, label, None)

    return {
        "check": check,
        "matrix": most_confused(check, MAX_MATRIX) if "confusion" in check else None,
        "suspects": [
            photo(each["file"], each["label"]) for each in check["suspects"][:MAX_SUSPECTS]
        ],
    }


def most_confused(check: Mapping[str, Any], most: int) -> list[dict[str, Any]]:
    """The confusion matrix among the classes with most mistakes: each one's `counts` as a row."""
    counts = np.array(check["confusion"])
    mistakes = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    shown = sorted(np.argsort(-mistakes, kind="stable")[:most])
    return [check["classes"][row] | {"counts": counts[row, shown].tolist()} for row in shown]


def _without_folders(setting: Any) -> Any:
    """A page is passed on, and an absolute path may name a user, a customer or a patient."""
    if isinstance(setting, list | tuple):
        return ", ".join(str(_without_folders(each)) for each in setting)
    is_absolute = isinstance(setting, str | Path) and Path(setting).is_absolute()
    return Path(setting).name if is_absolute else setting


def _rendered(template: str, **values: Any) -> str:
    templates = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["last_part"] = lambda path: Path(path).name or path
    templates.filters["without_folders"] = _without_folders
    page = templates.get_template(template).render(version=__version__, **values)
    return page.encode(errors="backslashreplace").decode()  # a file's name may not be Unicode
