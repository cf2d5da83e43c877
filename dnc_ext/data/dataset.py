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

from dnc_ext.data.decoding import decode
from dnc_ext.data.pictures import from_pillow, from_samples
from dnc_ext.data.source import MAX_IMAGES, Source
from dnc_ext.errors import InputError

ROUNDING_SLACK = 1e-3  # resizing in floats can step just outside [0, 1]
IMAGE_KEYS, LABEL_KEYS = ("image", "img", "pixel_values"), ("label", "labels", "target")
# These may draw any item, though one pass need not.
WHOLE_SAMPLERS = data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler


class DatasetSource(Source):
    """An item is an image, (image, label), or a dict of them. An image is a path, a PIL image, or
    a tensor (C, H, W), uint8 or from 0 to 1.
    """

    def __init__(self, images: Any) -> None:
        dataset = images.dataset if isinstance(images, data.DataLoader) else images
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

    def picture(self, index: int, size: int) -> Image.Image:
        image, _ = self._item(index)
        if isinstance(image, str | os.PathLike):
            return decode(Path(image).expanduser(), size)
        try:
            return from_pillow(image) if isinstance(image, Image.Image) else _from_tensor(image)
        except InputError as error:
            raise InputError(f"cannot use item {index} of the Dataset: {error}") from error

    def labeling(self) -> tuple[list[str], list[int]] | str:
        labels = []
        for index in range(len(self.names)):
            _, label = self._item(index)
            label = label.tolist() if isinstance(label, Tensor | np.generic) else label
            if not isinstance(label, int | str):
                return f"item {index} of the Dataset is not (image, integer or string)"
            labels.append(label)
        values, positions = np.unique(labels, return_inverse=True)
        titles = dict(enumerate(getattr(self._dataset, "classes", ())))
        return [str(titles.get(value, value)) for value in values.tolist()], positions.tolist()

    def _item(self, index: int) -> tuple[Any, Any]:
        item = self._dataset[self._keys[index]]
        if isinstance(item, Mapping):
            if not (key := next((key for key in IMAGE_KEYS if key in item), None)):
                raise InputError(f"item {index} of the Dataset has no 'image', only {[*item]}")
            return item[key], next((item[key] for key in LABEL_KEYS if key in item), None)
        image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
        return image, label


def _drawn(loader: data.DataLoader) -> Sequence[int]:
    """The items that the loader can give, in order: a sampler may hold out a test set."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if isinstance(sampler, WHOLE_SAMPLERS):
        return range(len(getattr(sampler, "data_source", loader.dataset)))
    batches = loader.batch_sampler
    custom = batches is not None and not isinstance(batches, data.BatchSampler)
    with torch.random.fork_rng([]):
        return sorted(set(map(int, chain.from_iterable(batches) if custom else sampler)))


def _from_tensor(image: Any) -> Image.Image:
    if not isinstance(image, Tensor):
        raise InputError(f"it must be a path, a PIL image or a tensor, not {type(image).__name__}")
    if image.ndim not in (2, 3) or (image.ndim == 3 and len(image) not in (1, 3)):
        raise InputError(f"it must have 1 or 3 bands as (C, H, W), not {tuple(image.shape)}")
    if image.is_floating_point():
        low, high = map(float, image.detach().aminmax())
        if not (low >= -ROUNDING_SLACK and high <= 1 + ROUNDING_SLACK):
            raise InputError(
                f"its values span {low:.3g} to {high:.3g}, not 0 to 1; leave out any Normalize"
            )
        image = image.float().mul(255).round().to(torch.uint8)
    elif image.dtype != torch.uint8:
        raise InputError(f"it must be uint8 or floating point, not {image.dtype}")
    return from_samples(image.reshape(-1, *image.shape[-2:]).permute(1, 2, 0).numpy(force=True))
