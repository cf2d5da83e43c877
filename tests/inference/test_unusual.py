import numpy as np
import pytest
import timm
import torch
from PIL import ExifTags, Image
from scipy.spatial.distance import cdist

from dnc_ext import find_unusual
from dnc_ext.errors import DncWarning, InputError
from dnc_ext.inference.unusual import search, usual_patches
from dnc_ext.inference.unusual.holding_out import among_good, limit_of
from dnc_ext.inference.unusual.patches import Seen
from dnc_ext.inference.unusual.tiling import Tiling, size_for, stitched
from dnc_ext.inference.unusual.usual_patches import Memory
from tests.pictures import part, save

pytestmark = pytest.mark.filterwarnings("ignore:with only")
QUICK = {"size": 64, "progress": False}


@pytest.fixture(scope="module")
def vit():
    torch.manual_seed(0)
    return timm.create_model("test_vit", num_classes=0, depth=2, img_size=64, patch_size=8).eval()


@pytest.fixture(scope="module")
def convnet():
    torch.manual_seed(0)
    return timm.create_model("test_resnet", num_classes=0, zero_init_last=False).eval()


def seen(patches):
    """An image of one tile."""
    return Seen(patches[None, None], [patches.mean((0, 1))], patches[0, 0])


def test_the_heat_is_the_mahalanobis_distance_to_the_nearest_patch():
    good, new = (torch.randn(7, 6, 6, 5) @ torch.randn(5, 5)).split([6, 1])
    rows = good.flatten(0, 2).double().numpy()
    covariance = np.cov(rows.T, bias=True)
    covariance += usual_patches.SHRINKAGE * covariance.diagonal().mean() * np.eye(5)
    true = cdist(new.flatten(0, 2), rows, "mahalanobis", VI=np.linalg.inv(5 * covariance)).min(1)
    found = Memory([*map(seen, good)], range(6)).compare(seen(new[0]))
    np.testing.assert_allclose(found.heat.flatten(), true, rtol=1e-3)


def test_a_change_along_an_axis_that_is_not_searched_still_counts():
    spread = torch.linspace(1, 0.1, usual_patches.SEARCHED_AXES + 8)
    *good, new = torch.randn(41, 12, 12, len(spread)) * spread
    new[3, 7, -1] += 3
    found = Memory([*map(seen, good)], range(40))
    assert divmod(int(found.compare(seen(new)).heat.argmax()), 12) == (3, 7)
    assert found._search.n_samples_fit_ == usual_patches.KEPT_PATCHES


@pytest.mark.parametrize(("count", "asked"), [(19, 0.05), (40, 0.05), (99, 0.2)])
def test_the_limit_keeps_its_rate_of_false_alarms(count, asked):
    scores = torch.rand(2000, count)  # so a new score passes a limit with the chance 1 − limit
    rate = 1 - np.mean([limit_of(each, asked) for each in scores])
    assert rate == pytest.approx(int(asked * (count + 1)) / (count + 1), abs=0.004)


def test_a_burst_is_held_out_whole():
    """Or each frame would meet its twin, and new good images would pass the limit."""
    scenes, pictures = torch.randn(10, 4, 4, 8), torch.randint(256, (10, 48, 48))
    frames = [seen(each + 0.01 * torch.randn(4, 4, 8)) for each in scenes.repeat_interleave(2, 0)]
    known, held_out = among_good(frames, pictures.repeat_interleave(2, 0).byte(), 48)
    new = [known.compare(seen(each)).spots for each in torch.randn(20, 4, 4, 8)]
    assert np.mean([each.spots for each in held_out]) == pytest.approx(np.mean(new), rel=0.15)


@pytest.mark.parametrize(
    ("shape", "tiles", "size", "grid"),
    [
        ((64, 64), None, 128, (1, 1)),
        ((128, 128), None, 224, (1, 1)),
        ((640, 480), None, 336, (1, 1)),
        ((1024, 1024), None, 336, (2, 2)),
        ((128, 1280), None, 336, (5, 1)),
        ((4000, 3000), None, 336, (3, 4)),
        ((4000, 3000), 1, 336, (1, 1)),
        ((4000, 3000), 48, 336, (6, 8)),
        ((50_000, 100), None, 336, (1, 16)),
    ],
)
def test_the_size_and_the_tiles(shape, tiles, size, grid):
    tiling = Tiling.of([shape], size_for([shape]), tiles)
    width, height = tiling.sides(*shape)
    assert tiling.sides(shape[0] // 2, shape[1] // 2) == (width, height)
    assert tiling.cut(torch.empty(height, width, 3)).shape == (*grid, size, size, 3)


def test_stitching_undoes_cutting():
    tiling = Tiling(16, 2, 3, 1.5)
    picture = torch.rand(*tiling.sides(200, 300)[::-1])
    torch.testing.assert_close(stitched(tiling.cut(picture[..., None])[..., 0]), picture)


@pytest.mark.parametrize(("family", "reach"), [("vit", 0.13), ("convnet", 0.3)])
@pytest.mark.parametrize("shape", [(64, 64), (64, 400), (200, 150)], ids=str)
def test_a_spot_is_flagged_and_located(request, family, reach, shape):
    good = [part(seed, *shape) for seed in range(10)]
    images = [part(20, *shape), part(21, *shape, spot=(0.8, 0.3)), part(22, *shape)]
    found = find_unusual(request.getfixturevalue(family), images, good, **QUICK)
    assert found.names[0] == found.flagged[0] == "1"
    assert found.scores[0] > 1.2 * found.limit
    assert found.place(0) == pytest.approx((0.8, 0.3), abs=reach)
    assert (found.tiling.along > 1) == (shape != (64, 64))


@pytest.mark.parametrize("kept", [30, 12])
def test_without_good_images_those_with_one_fault_do_not_vouch_for_each_other(
    vit, monkeypatch, kept
):
    monkeypatch.setattr(search, "SAMPLE_BYTES", kept * 8 * 8 * 64 * 2 - 1)
    images = [part(seed, spot=(0.3, 0.6) if seed % 10 == 4 else None) for seed in range(30)]
    found = find_unusual(vit, images, **QUICK)
    assert set(found.names[:3]) == {"04", "14", "24"}
    assert (len(found), found.limit, found.flagged) == (30, None, [])
    assert len(set(found.nearest.names)) <= 0.8 * kept
    assert not [name for name in found.nearest.names if name in found.names[:3]]
    assert all(own != other for own, other in zip(found.names, found.nearest.names, strict=True))


def test_copies_of_a_blank_frame_are_not_usual(vit):
    found = find_unusual(vit, [*map(part, range(8)), *[part(0) * 0] * 5], **QUICK)
    assert found.names[:5] == ["08", "09", "10", "11", "12"]


def test_a_file_gives_one_result_however_it_was_saved(vit, tmp_path):
    pixels, exif = part(9, 64, 200, spot=(0.2, 0.7)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright = save(tmp_path / "upright.png", pixels)
    turned = save(tmp_path / "turned.png", np.rot90(pixels), exif=exif)
    found = find_unusual(vit, [upright, turned], [part(0, 64, 200), part(1, 64, 200)], **QUICK)
    torch.testing.assert_close(*found.heat_maps, atol=0.02, rtol=0)


def test_deep_images_are_read_with_the_good_ones_range(vit):
    *good, new = (part(seed).astype(np.uint16) * 16 for seed in range(7))
    alone = find_unusual(vit, [new], good, **QUICK)
    with pytest.warns(DncWarning, match="range|level"):
        found = find_unusual(vit, [new, new * 2], good, **QUICK)
    torch.testing.assert_close(found.scores[found.names.index("0")], alone.scores[0])


def test_few_images(vit):
    with pytest.warns(DncWarning, match="one good image cannot set a limit"):
        found = find_unusual(vit, [part(1), part(2, spot=(0.5, 0.5))], [part(0)] * 2, **QUICK)
    assert (found.names, found.limit) == (["1", "0"], None)
    with pytest.warns(DncWarning, match="up to 25% of new good ones may be flagged, not 5%"):
        find_unusual(vit, [part(5)], [*map(part, range(3))], **QUICK)
    assert find_unusual(vit, [part(0), part(1, spot=(0.5, 0.5)), part(2)], **QUICK).names[0] == "1"
    with pytest.raises(InputError, match="at least 3 different images, not 2"):
        find_unusual(vit, [part(0), part(1), part(1)], **QUICK)


def test_a_model_without_maps_is_refused():
    with pytest.raises(InputError, match="no inner maps"):
        find_unusual(torch.nn.Flatten(), [*map(part, range(3))])
