"""`load_images`: chooses the reader for what the user points at."""

import os
from pathlib import Path

from dnc_ext.data.benchmarks import benchmark_named
from dnc_ext.data.folder import FolderSource
from dnc_ext.data.image_set import Images, ImageSet, as_image_set
from dnc_ext.data.label_table import read_labels
from dnc_ext.data.reading import Numbers, Reading
from dnc_ext.errors import InputError


def load_images(
    path: str | os.PathLike[str] | Images,
    *,
    labels: str | os.PathLike[str] | None = None,
    layout: str | None = None,
    bands: Numbers = None,
    rgb: Numbers = None,
    range: Numbers = None,
    window: Numbers = None,
) -> ImageSet:
    """Finds a set of images. None is decoded yet.

    Args:
        path: A folder, or one image. If each lies in `path/CLASS/`, those folders are the labels.
            Or a Dataset or other images, to give them bands or a range.
        labels: A CSV file of file and class. The set then has the images that it labels.
        layout: One of the benchmark's data sets, such as "chestx", as its publisher ships it.
        bands: Which to read, from 1, as (4, 3, 2); or "all".
        rgb: Those of them that are red, green and blue.
        range: Black and white, as (low, high) or one such pair for each band; or "image", to
            stretch each image on its own. By default the model's, or else fitted to the set.
        window: A range as DICOM gives it: (centre, width).

    Returns:
        A set with `len`, `split`, `names`, `classes` and `labels`.

    Raises:
        InputError: There are no images, or the table or an option cannot be used.

    Example:
        >>> unlabeled, labeled = load_images("tiles", bands="all", rgb=(4, 3, 2)).split(0.5)
    """
    reading = Reading.parsed(bands, rgb, range, window)
    if not isinstance(path, str | os.PathLike):
        if labels or layout:
            raise InputError("labels and layout need the path of a folder")
        return as_image_set(path).read_by(reading)
    root = Path(path).expanduser()
    if layout is None:
        folder = FolderSource(root)
        source = folder if labels is None else read_labels(folder, Path(labels).expanduser())
        return ImageSet(source, reading=reading)
    if labels is not None:
        raise InputError(f"the layout {layout} brings its own labels")
    benchmark = benchmark_named(layout)
    return ImageSet(benchmark.source(root), last_fifth=benchmark.last_fifth, reading=reading)
