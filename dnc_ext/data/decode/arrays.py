"""NumPy's arrays and files, and torch's tensors."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dnc_ext.data.decode.raster import Raster, Request, require_pixels
from dnc_ext.errors import InputError

SIGNATURE = b"\x93NUMPY"
ROUNDING_SLACK = 1e-3  # resizing in floats can step just outside [0, 1]


def read_npy(path: Path, request: Request) -> Raster:
    raster = from_array(np.load(path, mmap_mode="r", allow_pickle=False))
    require_pixels(*raster.size)
    request.claim(raster.size[0] * raster.size[1], np.asarray(raster.samples).nbytes)
    return raster


def from_array(array: np.ndarray) -> Raster:
    """(H, W), (H, W, bands) or (bands, H, W). The bands are the end that leaves a square image, or
    else the shorter end.
    """
    if array.ndim not in (2, 3) or array.dtype.kind not in "uif" or not array.size:
        raise InputError(f"it holds {array.dtype} of shape {array.shape}, which is no image")
    if array.ndim == 2:
        return Raster(array[..., None])
    first, middle, last = array.shape
    if first == last:
        raise InputError(f"its shape {array.shape} does not say whether bands come first or last")
    bands_first = middle == last or (first != middle and first < last)
    return Raster(np.moveaxis(array, 0, 2) if bands_first else array)


def from_tensor(image: Tensor, raw: bool) -> Raster:
    """(C, H, W) or (H, W). Floats in one or three bands are a picture from 0 to 1, unless `raw`."""
    if image.ndim not in (2, 3) or image.dtype in (torch.bool, torch.int64) or image.is_complex():
        raise InputError(
            f"it must be (C, H, W) of floats, or of integers of up to 32 bits, not {image.dtype} "
            f"of shape {tuple(image.shape)}"
        )
    image = image.detach().reshape(-1, *image.shape[-2:])
    if image.is_floating_point():
        image = image.float()
        if len(image) in (1, 3) and not raw:
            low, high = map(float, image.aminmax())
            if not (low >= -ROUNDING_SLACK and high <= 1 + ROUNDING_SLACK):
                raise InputError(
                    f"its values span {low:.3g} to {high:.3g}, not 0 to 1; leave out any "
                    "Normalize or, for measurements, give load_images a range"
                )
            image = image.mul(255).round().to(torch.uint8)
    return Raster(image.permute(1, 2, 0).numpy(force=True))
