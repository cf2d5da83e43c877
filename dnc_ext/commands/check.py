"""`dnc check`."""

import logging
from dataclasses import asdict
from typing import Any

from dnc_ext.commands.shared.encoding import encoder_of, skipped
from dnc_ext.commands.shared.outputs import Outputs
from dnc_ext.commands.shared.stages import ready_model, result_of
from dnc_ext.commands.shared.support import load_labeled, load_support
from dnc_ext.data import load_images
from dnc_ext.errors import counted
from dnc_ext.files import write_atomically
from dnc_ext.inference.checking import checked, few_of, require_few_classes
from dnc_ext.inference.embedded import embed_sets
from dnc_ext.settings.everyday import Check

log = logging.getLogger(__name__)


def execute(job: Check) -> dict[str, Any]:
    """Writes the page too, if the job names one."""
    outputs, folder = Outputs(job), job.support or job.images
    assert folder
    given = [load_support(folder, job)]
    if job.test and job.test.is_file():
        options = job.tables.given() | job.reading.given() | {"labels": job.test}
        given.append(load_labeled(job.images or folder, **options))
    elif job.test:
        given.append(
            load_labeled(job.test, multi_label=job.tables.multi_label, **job.reading.given())
        )
    require_few_classes(*given)
    if not job.test and job.images and job.has_labels:
        given.append(few_of(load_images(job.images, **job.reading.given())))
    model = ready_model(job.network)
    log.info(f"Checking a classifier of {counted(len(given[0]), 'label')}")
    encoder = encoder_of(job.encoding, model)
    sets = embed_sets(encoder, *given, skip_bad=job.encoding.skip_bad)
    found = asdict(checked(encoder, *sets, is_test=bool(job.test)))
    if job.out:
        from dnc_ext.report import check_page  # slow to import

        subject = ", ".join(path.absolute().name for path in job.tables.labels or [folder])
        page = check_page(found, sets[0].images, subject)
        with outputs.writing():
            write_atomically(job.out, page.encode())
    return result_of(job, model) | found | {"skipped": skipped(sets)}
