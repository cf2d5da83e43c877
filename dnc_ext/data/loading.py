"""`load_images` chooses the reader for what the user points at. `load_digits` is the example."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from dnc_ext.data.benchmarks.cross_domain import BENCHMARKS, LAST_FIFTH
from dnc_ext.data.decode.band_options import Numbers, Reading
from dnc_ext.data.image_set import Images, ImageSet, as_image_set
from dnc_ext.data.labels.table import read_labels
from dnc_ext.data.listing.folder import FolderSource
from dnc_ext.errors import InputError, require_one_of
from dnc_ext.files import StrPath

INK_LEVELS = 16  # of the digits


def load_images(
    path: StrPath | Images,
    *,
    labels: StrPath | Sequence[StrPath] | None = None,
    file_column: str | None = None,
    class_column: str | None = None,
    group_column: str | None = None,
    multi_label: bool = False,
    layout: str | None = None,
    skip_bad: bool = False,
    bands: Numbers = None,
    rgb: Numbers = None,
    range: Numbers = None,
    window: Numbers = None,
    frames: str | None = None,
) -> ImageSet:
    """Finds a set of images. None is decoded yet, unless with `skip_bad`.

    Args:
        path: A folder, or one image. If each lies in `path/CLASS/`, those folders are the labels.
            Or a Dataset or other images, to give them bands or a range.
        labels: A CSV file of file and class, or several. The set has the images that they label.
        file_column, class_column: Their titles, if they are unusual.
        group_column: The title of their patients, sites or videos, which tests keep together.
        multi_label: An image may have any number of labels: as "a|b", in several rows, or in a
            column of 0 and 1 for each. A Dataset gives them as a list of strings, without this.
        layout: One of the benchmark's data sets, such as "chestx", as its publisher ships it.
        skip_bad: Tries each image now, and leaves out those that cannot be read, with a warning.
            The set's `skipped` has them.
        bands: Which to read, from 1, as (4, 3, 2); or "all".
        rgb: Those of them that are red, green and blue.
        range: Black and white, as (low, high) or one such pair for each band; or "image", to
            stretch each image on its own. By default the model's, or else fitted to the set.
        window: A range as DICOM gives it: (centre, width).
        frames: What to read of a stack or an animation: "first", "middle", "max" or "mean".
            By default the model's, or else the first, with a warning.

    Returns:
        A set with `len`, `split`, `names`, `classes` and `labels`.

    Raises:
        InputError: There are no images, or the table or an option cannot be used.

    Example:
        >>> unlabeled, labeled = load_images("tiles", bands="all", rgb=(4, 3, 2)).split(0.5)
    """
    reading = Reading.parsed(bands, rgb, range, window).with_frames(frames)
    tables = [labels] if isinstance(labels, str | os.PathLike) else labels or []
    if (file_column or class_column) and not tables:
        raise InputError("--file-column and --class-column need --labels, the table")
    if group_column and not tables:
        raise InputError("--group-column needs --labels, the table that has it")
    if not isinstance(path, str | os.PathLike):
        if tables or layout:
            raise InputError("labels and layout need the path of a folder")
        images = as_image_set(path).read_by(reading)
    elif layout is None:
        folder = FolderSource(Path(path).expanduser(), multi_label)
        paths = [Path(table).expanduser() for table in tables]
        columns = file_column, class_column, group_column
        source = read_labels(folder, paths, *columns) if paths else folder
        images = ImageSet(source, reading=reading)
        images.survey.pile = ImageSet(folder).survey if paths else None
    elif tables or multi_label:
        raise InputError(f"the layout {layout} brings its own labels")
    else:
        require_one_of("layout", layout := str(layout).lower(), BENCHMARKS)
        source = BENCHMARKS[layout].source(Path(path).expanduser())
        images = ImageSet(source, last_fifth=layout in LAST_FIFTH, reading=reading)
    return images.readable() if skip_bad else images


def load_digits() -> ImageSet:
    """scikit-learn's 1,797 handwritten digits, of 8×8 pixels."""
    from sklearn import datasets  # slow to import, and only the example needs it

    digits = datasets.load_digits()
    images = torch.from_numpy(digits.images / INK_LEVELS)
    return as_image_set(TensorDataset(images, torch.from_numpy(digits.target)))
