"""Which pages and frames of a file are its image."""

import uuid

import numpy as np
import pytest
import tifffile
from PIL import Image

from dnc_ext import load_images, predict
from dnc_ext.errors import DncWarning, InputError
from tests.data.test_ranges import SIZE, identity, seen
from tests.pictures import noise

pytestmark = pytest.mark.filterwarnings("error::dnc_ext.errors.DncWarning")

STACK = noise(3, SIZE, SIZE)
CHOICES = {
    "first": lambda stack: stack[0],
    "middle": lambda stack: stack[len(stack) // 2],
    "max": lambda stack: stack.max(0),
    "mean": lambda stack: stack.mean(0).round(),
}


def levels(path, channels=3, **options):
    return (255 * seen(path, channels, **options)).round()


def plate(folder, planes, axis=None, companion=False):
    """A file for each of `planes`, with its pages along `axis`. Each describes the whole plate."""
    ids = [uuid.UUID(int=index).urn for index in range(len(planes))]
    sizes = " ".join(f'Size{a}="{len(planes[0]) if a == axis else 1}"' for a in "ZCT")
    images = "".join(
        f'<Image ID="Image:{n}"><Pixels ID="Pixels:{n}" DimensionOrder="XYZCT" Type="uint8" '
        f'SizeX="{SIZE}" SizeY="{SIZE}" {sizes}><TiffData PlaneCount="{len(planes[0])}">'
        f'<UUID FileName="{n}.ome.tif">{own}</UUID></TiffData></Pixels></Image>'
        for n, own in enumerate(ids)
    )
    xml = '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{}">{}</OME>'
    if companion:
        (folder / "plate.companion.ome").write_text(xml.format("plate", images))
        images = '<BinaryOnly MetadataFile="plate.companion.ome" UUID="plate"/>'
    for n, own in enumerate(ids):
        options = {"description": xml.format(own, images), "metadata": None, "ome": False}
        options["compression"] = "zlib"  # or the first file's pixels lie just where each one's do
        tifffile.imwrite(folder / f"{n}.ome.tif", planes[n], photometric="minisblack", **options)
    return folder


def test_each_file_of_a_plate_gives_its_own_pixels(tmp_path):
    planes = [np.full((1, SIZE, SIZE), level, np.uint8) for level in (44, 124, 204)]
    assert levels(plate(tmp_path, planes)).mean((1, 2, 3)).tolist() == [44, 124, 204]


@pytest.mark.parametrize("companion", [False, True])
def test_a_plates_files_keep_their_axes(tmp_path, companion):
    wells = noise(2, 3, SIZE, SIZE)
    files = [tmp_path / "0.ome.tif", tmp_path / "1.ome.tif"]
    plate(tmp_path, wells, "C", companion)
    np.testing.assert_array_equal(levels(files), wells)
    plate(tmp_path, wells, "Z", companion)
    with pytest.warns(DncWarning, match="several frames"):
        np.testing.assert_array_equal(levels(files), wells[:, [0] * 3])


@pytest.mark.parametrize("layout", ["tagged", "untagged", "subifd"])
def test_a_preview_is_not_the_image(tmp_path, layout):
    image = noise(SIZE, SIZE, 3)
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        marks = {"subfiletype": int(layout != "untagged"), "subifds": int(layout == "subifd")}
        file.write(image[::4, ::4], metadata=None, **marks)
        file.write(image, metadata=None)
    np.testing.assert_array_equal(levels(tmp_path)[0], image.transpose(2, 0, 1))


def described(axes, **options):
    return lambda path, stack: tifffile.imwrite(path, stack, metadata={"axes": axes}, **options)


def animated(kind):
    def write(path, stack):
        first, *rest = map(Image.fromarray, stack)
        first.save(path, kind, save_all=True, append_images=rest, lossless=True)

    return write


WRITERS = {
    "imagej slices": described("ZYX", imagej=True),
    "imagej with one page of tags": described("TYX", imagej=True, truncate=True),
    "ome times": described("TYX", ome=True, photometric="minisblack"),
    "tifffile slices": described("ZYX", photometric="minisblack", compression="zlib"),
    "slices stored as samples": described("ZYX", photometric="rgb", planarconfig="separate"),
    **{kind: animated(kind) for kind in ("GIF", "PNG", "WEBP")},
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_slices_and_times_are_frames_and_not_colours(tmp_path, write):
    write(tmp_path / "a.tif", STACK)
    with pytest.warns(DncWarning, match="several frames, of which the first is used; --frames"):
        np.testing.assert_array_equal(levels(tmp_path)[0], STACK[[0] * 3])
    for frames, choose in CHOICES.items():
        np.testing.assert_array_equal(levels(tmp_path, frames=frames)[0], [choose(STACK)] * 3)


@pytest.mark.parametrize(("axes", "kind"), [("TCYX", "imagej"), ("CZYX", "ome"), ("TYXS", "ome")])
def test_frames_keep_their_channels(tmp_path, axes, kind):
    stack = noise(5, 3, SIZE, SIZE)
    order = {"TCYX": (0, 1, 2, 3), "CZYX": (1, 0, 2, 3), "TYXS": (0, 2, 3, 1)}[axes]
    described(axes, **{kind: True})(tmp_path / "a.tif", stack.transpose(order))
    for frames, choose in CHOICES.items():
        np.testing.assert_array_equal(
            levels(tmp_path, frames=frames, bands="all")[0], choose(stack)
        )


def test_an_option_says_what_pages_are(tmp_path):
    tifffile.imwrite(tmp_path / "plain.tif", STACK, photometric="minisblack", metadata=None)
    np.testing.assert_array_equal(levels(tmp_path / "plain.tif", frames="max")[0, 1], STACK.max(0))
    WRITERS["imagej slices"](tmp_path / "slices.tif", STACK)
    np.testing.assert_array_equal(levels(tmp_path / "slices.tif", bands="all")[0], STACK)
    with pytest.raises(InputError, match="unknown frames 'last'"):
        load_images(tmp_path, frames="last")


def test_no_data_counts_for_nothing_in_a_projection(tmp_path):
    stack = np.uint16([100, 65535, 200]).repeat(SIZE**2).reshape(STACK.shape)
    described("ZYX", imagej=True, extratags=[(42113, "s", 0, "65535")])(tmp_path / "a.tif", stack)
    found = [levels(tmp_path, frames=how, range="0:255").mean() for how in ("max", "mean")]
    assert found == [200, 150]


def test_new_images_take_the_supports_frames(tmp_path):
    for name, level in ("dim", 60), ("bright", 250):
        (tmp_path / "support" / name).mkdir(parents=True)
        stack = STACK // 8 + np.uint8([0, level - 32, 0])[:, None, None]
        WRITERS["imagej slices"](tmp_path / "support" / name / "0.tif", stack)
    support = load_images(tmp_path / "support", frames="max")
    assert predict(identity(), support, load_images(tmp_path)).classes == ["bright", "dim"]
