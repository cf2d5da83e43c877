"""`dnc suggest` chooses images to label, and hands them out as a table or as pictures."""

import logging
import shlex
from collections.abc import Sequence
from typing import Any

from dnc_ext.commands.shared.encoding import embedded, skipped
from dnc_ext.commands.shared.outputs import Outputs
from dnc_ext.commands.shared.placing import hand_out
from dnc_ext.commands.shared.stages import ready_model, result_of
from dnc_ext.commands.shared.support import load_labeled, reunite
from dnc_ext.data import load_images
from dnc_ext.data.labels.cells import table_of
from dnc_ext.data.labels.label_lists import NO_LABELS
from dnc_ext.errors import counted, warn
from dnc_ext.files import write_atomically
from dnc_ext.inference.suggestion import suggestions
from dnc_ext.settings.everyday import Suggest

log = logging.getLogger(__name__)


def execute(job: Suggest) -> dict[str, Any]:
    """Writes the table and its contact sheet, or the folder, if the job names one."""
    outputs, images = Outputs(job), load_images(job.images, **job.reading.given())
    folder = job.support or job.images
    reunite(job, images)
    options = job.tables.given() | job.reading.given()
    labeled = [load_labeled(folder, **options)] if job.has_labels else []
    model = ready_model(job.network)
    so_far = f", after {counted(len(labeled[0]), 'label')}" if labeled else ""
    log.info(f"Choosing {job.count:,} of {counted(len(images), 'image')}{so_far}")
    *known, pool = sets = embedded(job.encoding, model, *labeled, images)
    found = suggestions(pool, job.count, *known, random=job.random)
    if len(found) < job.count:
        warn(f"only {counted(len(found), 'image')} left to label, without blanks and copies")
    result = result_of(job, model) | {"suggestions": found.names, "skipped": skipped(sets)}
    chosen = pool.images.subset(found.positions)
    if job.out and job.as_table:
        from dnc_ext.report import contact_sheet  # slow to import

        classes = labeled[0].classes if labeled else []
        sheet = contact_sheet(chosen, job.out.name, classes, job.tables.multi_label)
        with outputs.writing():
            write_atomically(job.files[1], sheet.encode())
            # With the titles of the earlier tables, so that the same flags read all of them.
            titles = job.tables.file_column or "file", job.tables.class_column or "class"
            write_atomically(job.out, suggestions_csv(result, titles))
        how = f" (as a|b, or {NO_LABELS} for none)" * job.tables.multi_label
        log.info(f"Fill in its classes{how}, and {_giving_back_table(job)}")
    elif job.out:
        with outputs.writing():
            hand_out(job.out, chosen, as_stored=not job.reading.given())
        log.info(f"Move its pictures {_giving_back_folder(job)}")
    return result


def _giving_back_table(job: Suggest) -> str:
    """So that the earlier labels still count, and a random draw stays a test."""
    table = shlex.quote(str(job.out))
    if job.random and job.has_labels:
        return f"give it to dnc check with --test {table}"
    if job.support and job.support != job.images:  # the table names other images than those
        return f"put a copy of each image with the labeled ones, in {job.support}"
    if job.support and not job.tables.labels:
        return f"move each image into its class folder in {job.support}"
    flags = [word for path in (*job.tables.labels, job.out) for word in ("--labels", str(path))]
    for flag, title in (
        ("--file-column", job.tables.file_column),
        ("--class-column", job.tables.class_column),
    ):
        flags += [flag, title] if title else []
    flags += ["--multi-label"] * job.tables.multi_label
    return f"give it back with {shlex.join(flags)}"


def _giving_back_folder(job: Suggest) -> str:
    own, folder = "into a folder for each class", shlex.quote(str(job.out))
    if job.random and job.has_labels:
        return f"{own}, and give those to dnc check with --test {folder}"
    if tables := job.tables.labels:
        return f"{own}, and add their images' classes to {tables[-1]}, so that all labels count"
    if job.support:
        return f"into the class folders of {job.support}, beside the earlier ones"
    return f"{own}, and give those with --support {folder}"


def suggestions_csv(result: dict[str, Any], titles: Sequence[str] = ("file", "class")) -> bytes:
    return table_of(titles, [[name, ""] for name in result["suggestions"]])
