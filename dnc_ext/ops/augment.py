"""Turns decoded images into augmented, normalised views, in one launch.

A view's random choices are one row of `draws`, laid out as `Draw` in csrc/augment.h. Three
channels are RGB. Of any other count each is jittered as a grey image, so that no bands are mixed.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.ops import native

CROP = slice(0, 4)  # top, left, height, width, in whole pixels
FLIP, GREY = 4, 5  # 0 or 1
SIGMA = 6  # of the 5×5 blur; 0 for none
JITTER = slice(7, 10)  # which change comes first, second and third
FACTOR = slice(10, 13)  # and its strength
COLUMNS = 13
BRIGHTNESS, CONTRAST, SATURATION = range(3)


def augment(
    pixels: Tensor,  # (images, size, size, C), uint8 or int16, whose greatest value is white
    index: Tensor,  # (views,), int64
    draws: Tensor,  # (views, COLUMNS), float32
    affine: Tensor,  # (2, C), float32
    dtype: torch.dtype = torch.float32,
) -> Tensor:  # (views, C, size, size), channels_last
    """Crops and resizes, jitters, greys, blurs, flips and normalises `pixels[index]`."""
    if not native.available(pixels.device):
        return augment_reference(pixels, index, draws, affine).to(dtype)
    written = dtype if native.backend(pixels.device) == "cuda" else torch.float32
    return _kernel(pixels, index, draws, affine, written).permute(0, 3, 1, 2).to(dtype)


@torch.library.custom_op("dnc_ext::augment", mutates_args=())
def _kernel(
    pixels: Tensor, index: Tensor, draws: Tensor, affine: Tensor, dtype: torch.dtype
) -> Tensor:
    views = _empty_views(pixels, index, draws, affine, dtype)
    tensors = {"index": index, "draws": draws, "affine": affine, "views": views}
    raw = pixels.contiguous().view(torch.uint8)
    native.launch("augment", pixels=raw, deep=pixels.dtype == torch.int16, **tensors)
    return views


@_kernel.register_fake
def _empty_views(
    pixels: Tensor, index: Tensor, draws: Tensor, affine: Tensor, dtype: torch.dtype
) -> Tensor:
    return pixels.new_empty((index.shape[0], *pixels.shape[1:]), dtype=dtype)


def augment_reference(pixels: Tensor, index: Tensor, draws: Tensor, affine: Tensor) -> Tensor:
    """The same views from torch's operations, in the dtype of `affine`.

    Every view takes every stage, with neutral values where it drew none. So nothing passes between
    the host and the device, and a CUDA graph can hold it.
    """
    draws = draws.to(affine.dtype)[:, :, None, None]
    crop, flip, grey, sigma, kinds, factors = draws.split([4, 1, 1, 1, 3, 3], 1)
    images = pixels[index].permute(0, 3, 1, 2).to(affine.dtype).div_(torch.iinfo(pixels.dtype).max)
    kind = pixels.device.type
    with torch.autocast(kind if torch.amp.is_autocast_available(kind) else "cpu", enabled=False):
        views = _jitter(_resize(images, crop, flip), kinds, factors)
        views = _blur(views.lerp(_luma(views), grey), sigma)
    scale, shift = affine.view(2, -1, 1, 1).unbind()
    return torch.addcmul(shift, views, scale).contiguous(memory_format=torch.channels_last)


def _resize(images: Tensor, crop: Tensor, flip: Tensor) -> Tensor:
    size = images.shape[-1]
    start, length = crop.chunk(2, 1)  # (views, 2, 1, 1): down, across
    centres = torch.linspace(0.5 / size, 1 - 0.5 / size, size, dtype=crop.dtype, device=crop.device)
    inside = (centres * length).clamp_min_(0.5).minimum(length - 0.5)  # never blends past the crop
    rows, columns = ((start + inside) * (2 / size) - 1).unbind(1)  # (views, 1, size), in ±1
    columns = columns.lerp(columns.flip(-1), flip[:, 0])
    grid = torch.stack(torch.broadcast_tensors(columns, rows.mT), -1)
    return F.grid_sample(images, grid, align_corners=False)


def _jitter(views: Tensor, kinds: Tensor, factors: Tensor) -> Tensor:
    """Each change scales the distance from a pivot: black, the mean luma, or the pixel's own."""
    changes = (part.split(1, 1) for part in (kinds == CONTRAST, kinds == SATURATION, factors))
    for by_mean, by_own, factor in zip(*changes, strict=True):
        luma = _luma(views)
        pivot = torch.where(by_own, luma, luma.mean((2, 3), keepdim=True) * by_mean)
        views = pivot.lerp(views, factor).clamp_(0, 1)
    return views


def _blur(views: Tensor, sigma: Tensor) -> Tensor:
    """One depthwise convolution over all planes. A sigma of 0 leaves only the middle tap."""
    offsets = torch.arange(-2, 3, dtype=views.dtype, device=views.device)
    taps = (offsets / sigma.clamp_min(1e-6)).square_().mul_(-0.5).softmax(-1)  # (views, 1, 1, 5)
    filters = (taps.mT * taps).expand(-1, views.shape[1], 5, 5).reshape(-1, 1, 5, 5)
    planes = F.pad(views, (2, 2, 2, 2), mode="reflect").flatten(0, 1)
    return F.conv2d(planes, filters, groups=len(filters)).view_as(views)


def _luma(views: Tensor) -> Tensor:
    if views.shape[1] != 3:
        return views
    red, green, blue = views.split(1, 1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)
