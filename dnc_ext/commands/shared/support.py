"""Loading a job's labeled images."""

from pathlib import Path
from typing import Any, Protocol

from dnc_ext.data import ImageSet, as_labeled, load_images
from dnc_ext.data.decode import band_options
from dnc_ext.data.labels.class_folders import folder_classes
from dnc_ext.data.labels.class_names import no_classes
from dnc_ext.data.labels.table_rows import ONE_HOT
from dnc_ext.data.listing.folder import image_names, is_left_out
from dnc_ext.data.listing.stand_ins import find_originals
from dnc_ext.errors import InputError, warn
from dnc_ext.inference.classifier import support_classes
from dnc_ext.settings.everyday import Check, Fit, Predict, Suggest
from dnc_ext.settings.groups import Reading, Tables


class TakesLabels(Protocol):
    """Any record with these two groups."""

    @property
    def tables(self) -> Tables: ...
    @property
    def reading(self) -> Reading: ...


def load_labeled(folder: Path, **options: Any) -> ImageSet:
    """The options are those of `load_images`. An image without a class is left out."""
    folder = folder.expanduser()
    if not options.get("labels") and (folder / ONE_HOT).is_file():
        options |= {"labels": folder / ONE_HOT}
    images = load_images(folder, **options)
    if not options.get("labels"):
        found = folder_classes(folder, images.names)
        if found.classes and found.others:
            found.warn_of_others()
            kept = [position for position, name in enumerate(images.names) if name in found.classes]
            images = images.subset(kept).in_folders()
    return as_labeled(images)


def load_support(folder: Path, job: TakesLabels) -> ImageSet:
    """By the job's tables and bands. One class alone is refused before a model is loaded."""
    support_classes(support := load_labeled(folder, **job.tables.given(), **job.reading.given()))
    if not job.tables.labels:
        folders = {path.name for path in folder.expanduser().iterdir() if path.is_dir()}
        used = {name.partition("/")[0] for name in support.names}
        for name in sorted(folders - used - no_classes(folders)):
            if not is_left_out(name):
                warn(f"{folder / name} has no images, so no image will get that class")
    return support


def load_test(job: Check | Fit, test: Path) -> ImageSet:
    """Class folders, or a table of the job's images."""
    if not test.is_file():
        return load_labeled(test, multi_label=job.tables.multi_label, **job.reading.given())
    if not (folder := job.images or job.support):
        raise InputError(f"give IMAGES, the folder of the images that {test} names")
    return load_labeled(folder, **job.tables.given() | job.reading.given() | {"labels": test})


def files_of(images: ImageSet, given: Path) -> list[Path]:
    """The files that were listed in the folder `given`, even those that stand for others."""
    given = given.expanduser()
    return [given / name for name in images.names] if given.is_dir() else [given]


def reunite(job: Fit | Predict | Suggest, images: ImageSet) -> None:
    """Finds among the job's `images` those for which the pictures in its support stand."""
    if job.support and not job.tables.labels and (support := job.support.expanduser()).is_dir():
        pictures = (support / name for name in image_names(support))
        find_originals(pictures, files_of(images, job.images))


def reading_of(flags: Reading) -> band_options.Reading:
    """For images that `load_images` does not list."""
    parsed = band_options.Reading.parsed(flags.bands, flags.rgb, flags.range, flags.window)
    return parsed.with_frames(flags.frames)
