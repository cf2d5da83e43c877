import itertools

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as tv
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

from dnc_ext.models import InputSpec
from dnc_ext.ops import augment as op
from dnc_ext.ops import native
from dnc_ext.training.augmentation import Augmentation

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
AFFINE = InputSpec(1, MEAN, STD).affine()
STRONG = Augmentation(min_crop=0.08, jitter=0.6, grey=0.3, blur=0.5)


def case(size, views=12):
    pixels = torch.randint(256, (5, size, size, 3), dtype=torch.uint8)
    draws = STRONG.draw(np.random.default_rng(size), views, size)
    orders = itertools.cycle(itertools.permutations(range(3)))
    draws[:, op.JITTER] = torch.tensor(list(itertools.islice(orders, views))).float()
    return pixels, torch.randint(5, (views,)), draws


def torchvision_view(image, draw):
    view = image.permute(2, 0, 1).double() / 255
    view = tv.resized_crop(view, *map(int, draw[op.CROP]), size=list(image.shape[:2]))
    changes = (tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation)
    for kind, factor in zip(draw[op.JITTER], draw[op.FACTOR], strict=True):
        view = changes[int(kind)](view, factor)
    if draw[op.GREY] and len(view) == 3:
        view = tv.rgb_to_grayscale(view, 3)
    if draw[op.SIGMA]:
        view = tv.gaussian_blur(view, 5, draw[op.SIGMA])
    if draw[op.FLIP]:
        view = tv.horizontal_flip(view)
    return view


def torchvision_views(pixels, index, draws, plain=False):
    views = torch.stack(list(map(torchvision_view, pixels[index], draws.tolist())))
    return views if plain else tv.normalize(views, MEAN, STD)


@pytest.mark.parametrize("size", [3, 17, 33])
def test_views_match_torchvision(device, size):
    inputs = case(size)
    views = op.augment(*(tensor.to(device) for tensor in (*inputs, AFFINE)))
    assert views.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(views.cpu().double(), torchvision_views(*inputs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [3, 17])
def test_reference_matches_torchvision(size):
    inputs = case(size)
    views = op.augment_reference(*inputs, AFFINE.double())
    torch.testing.assert_close(views, torchvision_views(*inputs), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("channels", "dtype"), [(3, torch.int16), (1, torch.uint8), (4, torch.uint8), (13, torch.int16)]
)
def test_deep_pixels_and_any_bands_match_torchvision(device, channels, dtype):
    (_, index, draws), white = case(5, views=6), torch.iinfo(dtype).max
    pixels = torch.randint(white + 1, (5, 5, 5, channels), dtype=dtype)
    groups = (255 * pixels.double() / white).split(3 if channels == 3 else 1, 3)
    expected = torch.cat([torchvision_views(part, index, draws, plain=True) for part in groups], 1)
    affine = torch.rand(2, channels)
    expected = expected * affine[0, :, None, None] + affine[1, :, None, None]
    inputs = pixels, index, draws, affine
    views = op.augment(*(tensor.to(device) for tensor in inputs))
    assert views.is_contiguous(memory_format=torch.channels_last)
    for found in views.cpu(), op.augment_reference(*inputs):
        torch.testing.assert_close(found.double(), expected, atol=1e-5, rtol=0)


def test_autocast_leaves_the_reference_in_float32():
    inputs = (*case(9), AFFINE)
    expected = op.augment_reference(*inputs)
    with torch.autocast("cpu"):
        assert torch.equal(op.augment_reference(*inputs), expected)


@pytest.mark.gpu
def test_a_cuda_graph_holds_the_reference():
    inputs = [tensor.cuda() for tensor in (*case(33), AFFINE)]
    op.augment_reference(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        views = op.augment_reference(*inputs)
    inputs[2].copy_(inputs[2].flip(0))
    graph.replay()
    torch.testing.assert_close(views, op.augment(*inputs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_views_are_rounded_once(device, dtype):
    inputs = [tensor.to(device) for tensor in (*case(9, views=3), AFFINE)]
    assert torch.equal(op.augment(*inputs, dtype), op.augment(*inputs).to(dtype))


@pytest.mark.parametrize("fault", ["index", "crop"])
def test_nothing_outside_the_images_is_read(device, fault):
    pixels, index, draws = case(9, views=2)
    if fault == "index":
        index[1] = 5
    else:
        draws[1, op.CROP] = torch.tensor([4.0, 0, 6, 6])
    inputs = [tensor.to(device) for tensor in (pixels, index, draws, AFFINE)]
    if native.backend(device) == "cuda":
        views = op.augment(*inputs)
        assert views[0].isfinite().all()
        assert views[1].isnan().all()
    else:
        with pytest.raises(ValueError, match="outside the images"):
            op.augment(*inputs)


@pytest.mark.parametrize("min_crop", [0.08, 0.8])
def test_crops_are_distributed_as_torchvision_draws_them(min_crop):
    ours = Augmentation(min_crop, 0).draw(np.random.default_rng(0), 1500, 64)[:, op.CROP]
    image = torch.empty(3, 64, 64)
    draw = RandomResizedCrop.get_params
    theirs = torch.tensor([draw(image, (min_crop, 1), (3 / 4, 4 / 3)) for _ in range(1500)])
    for column in range(4):
        assert ks_2samp(ours[:, column], theirs[:, column]).pvalue > 1e-3


def test_each_view_has_its_own_draw():
    draws = STRONG.draw(np.random.default_rng(0), 4000, 32)
    shares = (draws[:, [op.FLIP, op.GREY, op.SIGMA]] > 0).double().mean(0)
    assert shares.tolist() == pytest.approx([0.5, 0.3, 0.5], abs=0.03)
    assert len(draws[:, op.JITTER].unique(dim=0)) == 6
    assert len(draws[:, op.FACTOR].unique(dim=0)) == 4000
    assert [draws[:, op.FACTOR].min(), draws[:, op.FACTOR].max()] == pytest.approx([0.4, 1.6], 0.01)
    unflipped = Augmentation(0.5, 0.2, flip=False).draw(np.random.default_rng(0), 100, 32)
    assert not unflipped[:, [op.FLIP, op.GREY, op.SIGMA]].any()
