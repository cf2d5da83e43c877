"""`dnc unusual`."""

import logging
from typing import Any

from dnc_ext.commands.shared.outputs import Outputs
from dnc_ext.commands.shared.stages import ready_model, result_of
from dnc_ext.data import load_images
from dnc_ext.data.labels.cells import table_of
from dnc_ext.files import write_atomically
from dnc_ext.inference.unusual import Ranking, find_unusual
from dnc_ext.settings.everyday import Unusual

COLUMNS = "file", "score", "flagged", "x", "y", "nearest"
DECIMALS = 4

log = logging.getLogger(__name__)


def execute(job: Unusual) -> dict[str, Any]:
    """Writes the table and its page too, if the job names them."""
    outputs, reading = Outputs(job), job.reading.given()
    images, good = load_images(job.images, **reading), None
    if job.good:
        good = load_images(job.good, **reading)
    given = job.given()
    options = {name: given[name] for name in ("false_alarms", "size", "tiles") if name in given}
    model, how = ready_model(job.network), job.encoding
    ranking = find_unusual(
        model, images, good, skip_bad=how.skip_bad, precision=how.precision, **options
    )
    if (limit := ranking.limit) is not None:
        log.info(f"Past the limit of {limit:.2f}: {len(ranking.flagged):,} of {len(ranking):,}")
    result = result_of(job, model)
    result["settings"]["size"] = ranking.tiling.size
    result |= {"limit": limit, "ranking": _rows(ranking), "skipped": ranking.skipped}
    if job.out:
        from dnc_ext.report import unusual_page  # slow to import

        page = unusual_page(ranking, job.images.absolute().name, job.out.name, bool(job.good))
        with outputs.writing():
            write_atomically(job.files[1], page.encode())
            write_atomically(job.out, ranking_csv(result))
    return result


def _rows(ranking: Ranking) -> list[dict[str, Any]]:
    past, rows = len(ranking.flagged), []
    each = ranking.names, ranking.scores.tolist(), ranking.nearest.names
    for rank, (name, score, nearest) in enumerate(zip(*each, strict=True)):
        flagged = None if ranking.limit is None else int(rank < past)
        score, x, y = (round(value, DECIMALS) for value in (score, *ranking.place(rank)))
        rows.append(dict(zip(COLUMNS, (name, score, flagged, x, y, nearest), strict=True)))
    return rows


def ranking_csv(result: dict[str, Any]) -> bytes:
    return table_of(COLUMNS, (row.values() for row in result["ranking"]))
