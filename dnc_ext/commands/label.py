"""`dnc label` serves the page in which images are labeled."""

import logging
import shlex
import threading
import webbrowser
from contextlib import closing, suppress
from typing import Any

from torch import nn

from dnc_ext.adapt import adapter_info, save_adapter
from dnc_ext.commands.adapt import adapted_model
from dnc_ext.commands.shared.encoding import encoder_of, skipped
from dnc_ext.commands.shared.kept import with_kept
from dnc_ext.commands.shared.stages import ready_model, result_of
from dnc_ext.data import ImageSet, load_images
from dnc_ext.data.listing.folder import FolderSource
from dnc_ext.errors import InputError, counted
from dnc_ext.inference.embedded import embed_sets
from dnc_ext.inference.exposure import trained_digests
from dnc_ext.labeling.app import Page
from dnc_ext.labeling.ledger import Ledger, sole_writer
from dnc_ext.labeling.marks import Marks
from dnc_ext.labeling.server import serving
from dnc_ext.labeling.session import Session
from dnc_ext.labeling.table_file import TableFile
from dnc_ext.progress import mirrored
from dnc_ext.settings.everyday import Label
from dnc_ext.settings.presets import PRESETS

log = logging.getLogger(__name__)


def execute(job: Label) -> dict[str, Any]:
    """Returns after Ctrl-C. A table that cannot be used is refused before the long work."""
    images = load_images(job.images, multi_label=job.multi_label, **job.reading.given())
    with sole_writer(job.out, job.test, job.notes, job.adapter, job.checkpoint):
        ledger, page = ledger_of(job, images), Page()
        with serving(page.app, job.port) as address:
            log.info(f"The page is at {address}")
            if not job.no_browser:  # some browsers do not return until they are closed
                threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
            with mirrored(page.preparing):
                model = kept_model(job, images)
                encoder = encoder_of(job.encoding, model)
                (pile,) = sets = embed_sets(encoder, images, skip_bad=job.encoding.skip_bad)
            page.preparing("Choosing the first images", 0, 0)
            shown = pile._replace(images=pile.images.read_as(pile.images.input_spec(model)))
            page.session = session = Session(shown, ledger, trained_digests(model))
            with closing(session), suppress(KeyboardInterrupt):
                wait(address)
        marks = ledger.current()
    log.info(_farewell(job, marks))
    counts = {"labels": len(marks.training), "tests": len(marks.tests)}
    return result_of(job, model) | counts | {"classes": marks.classes, "skipped": skipped(sets)}


def ledger_of(job: Label, images: ImageSet) -> Ledger:
    given = {"file": job.file_column, "class": job.class_column}
    given |= {"group": job.group_column} if job.group_column else {}
    assert isinstance(images.source, FolderSource)
    table, test = (TableFile(path, images.source, given) for path in (job.out, job.test))
    ledger = Ledger(table, test, job.notes)
    if job.group_column and not ledger.groups:
        raise InputError(f"--group-column: {job.out} gives no image a '{job.group_column}'")
    return ledger


def wait(address: str) -> None:
    log.info(f"Each label is saved at once, and Ctrl-C ends this. Ready at {address}")
    threading.Event().wait()


def kept_model(job: Label, images: ImageSet) -> nn.Module:
    """With the given adapter, or the one beside the table, which the first sitting makes."""
    network = job.network
    if network.adapter:
        return ready_model(network)
    if not job.adapter.exists():
        skip_bad = job.encoding.skip_bad
        model = adapted_model(
            images, network, preset=job.preset, checkpoint=job.checkpoint, skip_bad=skip_bad
        )
        save_adapter(model, job.adapter)
        job.checkpoint.unlink(missing_ok=True)
        log.info(f"Wrote {job.adapter}")
    if job.preset and not network.weights:
        preset, recorded = PRESETS[job.preset], adapter_info(job.adapter).model or ""
        network = network.filled(
            model=recorded if recorded.startswith(preset.models) else preset.model
        )
    # The first sitting loads it too, so that later ones find the same features in the cache.
    if (kept := with_kept(network, job.adapter)) is None:
        raise InputError(f"{job.adapter} is of another model or size; remove it to adapt anew")
    return kept


def _farewell(job: Label, marks: Marks) -> str:
    if not marks.training:
        return f"{job.out} has no label yet"
    words = ["dnc", "fit", str(job.images), "--labels", str(job.out)]
    names = "adapter", "file_column", "class_column", "group_column", "multi_label", "skip_bad"
    for name, value in job.flat().items():
        if value and name in (*names, "model", "weights", "size", *job.reading.given()):
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    tests = f", and {job.test} {len(marks.tests):,} for --test" if marks.tests else ""
    return (
        f"{job.out} has {counted(len(marks.training), 'label')}{tests}. "
        f"Next: {shlex.join(words)} --out classifier.safetensors"
    )
