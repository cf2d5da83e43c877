"""A torch Dataset, a DataLoader or a list as a source of images."""

import os
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data

from dnc_ext.data.decode import arrays, pillow, read_file
from dnc_ext.data.decode.raster import Raster, Request
from dnc_ext.data.labels.labels import Labels
from dnc_ext.data.listing.source import MAX_IMAGES, Source
from dnc_ext.errors import InputError

IMAGE_KEYS, LABEL_KEYS = ("image", "img", "pixel_values"), ("label", "labels", "target")
# These may draw any item, though one pass need not.
WHOLE_SAMPLERS = data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler


class DatasetSource(Source):
    """An item is an image, (image, label), or a dict of them. An image is a path, a PIL image, a
    tensor (C, H, W) or a NumPy array.
    """

    def __init__(self, images: Any) -> None:
        dataset: Any = images.dataset if isinstance(images, data.DataLoader) else images
        indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if not indexed or isinstance(dataset, str | data.IterableDataset):
            raise InputError(
                "images must come from load_images(path), or be a list of paths or a Dataset with "
                f"a length, not {type(dataset).__name__}"
            )
        if (count := len(dataset)) > MAX_IMAGES:
            raise InputError(f"the Dataset has {count:,} items, past the limit of {MAX_IMAGES:,}")
        self._dataset, self._keys = dataset, range(count) if dataset is images else _drawn(images)
        if not self._keys:
            raise InputError("the Dataset is empty")
        self.names = [str(key).zfill(len(str(count))) for key in self._keys]
        if isinstance(dataset, list | tuple) and all(map(self.path, range(len(self.names)))):
            self.names = [os.fspath(self._item(index)[0]) for index in range(len(self.names))]
        else:
            self.max_threads = 1  # a Dataset need not be thread-safe

    def path(self, index: int) -> Path | None:
        if not isinstance(self._dataset, list | tuple):  # asking a Dataset would load its image
            return None
        image, _ = self._item(index)
        return Path(image).expanduser() if isinstance(image, str | os.PathLike) else None

    def raster(self, index: int, request: Request) -> Raster | None:
        image, _ = self._item(index)
        if isinstance(image, str | os.PathLike):
            try:
                return read_file(Path(image).expanduser(), request)
            except InputError as error:
                raise error if self.path(index) else InputError(f"{image}: {error}") from None
        if isinstance(image, Image.Image):
            return Raster(pillow.samples_of(image))
        if isinstance(image, np.ndarray):
            return arrays.from_array(image)
        if isinstance(image, Tensor):
            return arrays.from_tensor(image, request.raw)
        kinds = "a path, a PIL image, a tensor or an array"
        raise InputError(f"it must be {kinds}, not {type(image).__name__}")

    def labeling(self) -> Labels | str:
        labels = []
        for index in range(len(self.names)):
            _, label = self._item(index)
            label = label.tolist() if isinstance(label, Tensor | np.generic) else label
            is_list = isinstance(label, list | tuple | set) and all(type(n) is str for n in label)
            if not (is_list or isinstance(label, int | str)):
                return f"item {index} of the Dataset is not (image, integer, string or strings)"
            labels.append(label)
        if not all(isinstance(label, int | str) for label in labels):
            each = (str(label) if isinstance(label, int) else label for label in labels)
            return Labels.named(each, multi_label=True)
        values, positions = np.unique(labels, return_inverse=True)
        titles = dict(enumerate(getattr(self._dataset, "classes", ())))
        classes = [str(titles.get(value, value)) for value in values.tolist()]
        return Labels(classes, [(position,) for position in positions.tolist()])

    def _item(self, index: int) -> tuple[Any, Any]:
        item = self._dataset[self._keys[index]]
        if isinstance(item, Mapping):
            if not (key := next((key for key in IMAGE_KEYS if key in item), None)):
                raise InputError(f"item {index} of the Dataset has no 'image', only {[*item]}")
            return item[key], next((item[key] for key in LABEL_KEYS if key in item), None)
        image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
        return image, label


def _drawn(loader: Any) -> Sequence[int]:
    """The items that a DataLoader can give, in order: a sampler may hold out a test set."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if isinstance(sampler, WHOLE_SAMPLERS):
        return range(len(getattr(sampler, "data_source", loader.dataset)))
    batches = loader.batch_sampler
    custom = batches is not None and not isinstance(batches, data.BatchSampler)
    with torch.random.fork_rng([]):
        return sorted(set(map(int, chain.from_iterable(batches) if custom else sampler)))
