"""The loop of labeling: `dnc suggest` chooses images, and `dnc check` judges the classifier."""

import logging
from dataclasses import asdict
from typing import Any

from dnc_ext.data import load_images
from dnc_ext.data.cells import table_of
from dnc_ext.errors import counted, warn
from dnc_ext.files import write_atomically
from dnc_ext.inference.checking import checked, few_of
from dnc_ext.inference.suggestion import suggestions
from dnc_ext.pipelines.applying import embedded, skipped
from dnc_ext.pipelines.outputs import Outputs
from dnc_ext.pipelines.placing import place
from dnc_ext.pipelines.stages import load_labeled, load_support, ready_model, result_of
from dnc_ext.settings import Bands, Labeled
from dnc_ext.settings.everyday import Check, Suggest

log = logging.getLogger(__name__)


def run_suggesting(job: Suggest) -> dict[str, Any]:
    """Writes the table and its contact sheet, or the folder, if the job names one."""
    outputs, images = Outputs(job), load_images(job.images, **job.given(Bands))
    folder = job.support or job.images
    labeled = [load_labeled(folder, **job.given(Labeled, Bands))] if job.has_labels else []
    model = ready_model(job)
    so_far = f", after {counted(len(labeled[0]), 'label')}" if labeled else ""
    log.info(f"Choosing {job.count:,} of {counted(len(images), 'image')}{so_far}")
    *known, pool = sets = embedded(job, model, *labeled, images)
    found = suggestions(pool, job.count, *known, random=job.random)
    if len(found) < job.count:
        warn(f"only {counted(len(found), 'image')} left to label, without blanks and copies")
    result = result_of(job, model) | {"suggestions": found.names, "skipped": skipped(sets)}
    chosen = pool.images.subset(found.positions)
    if job.out and job.as_table:
        from dnc_ext.report import contact_sheet  # slow to import

        sheet = contact_sheet(chosen, job.out.name, labeled[0].classes if labeled else [])
        with outputs.writing():
            write_atomically(job.files[1], sheet.encode())
            write_atomically(job.out, suggestions_csv(result))
        log.info(f"Fill in its classes, and give it back with --labels {job.out}")
    elif job.out:
        with outputs.writing():
            place(chosen, job.out, None, link=False)
        log.info("Move its images into a folder for each class, and give those with --support")
    return result


def suggestions_csv(result: dict[str, Any]) -> bytes:
    return table_of(["file", "class"], [[name, ""] for name in result["suggestions"]])


def run_checking(job: Check) -> dict[str, Any]:
    """Writes the page too, if the job names one."""
    outputs, folder = Outputs(job), job.support or job.images
    assert folder
    given = [load_support(folder, job)]
    if job.test and job.test.is_file():
        options = job.given(Labeled, Bands) | {"labels": job.test}
        given.append(load_labeled(job.images or folder, **options))
    elif job.test:
        given.append(load_labeled(job.test, **job.given(Bands)))
    elif job.images and job.has_labels:
        given.append(few_of(load_images(job.images, **job.given(Bands))))
    model = ready_model(job)
    log.info(f"Checking a classifier of {counted(len(given[0]), 'label')}")
    sets = embedded(job, model, *given)
    found = asdict(checked(model, *sets, is_test=bool(job.test)))
    if job.out:
        from dnc_ext.report import check_page  # slow to import

        subject = ", ".join(path.absolute().name for path in job.labels or [folder])
        page = check_page(found, sets[0].images, subject)
        with outputs.writing():
            write_atomically(job.out, page.encode())
    return result_of(job, model) | found | {"skipped": skipped(sets)}
