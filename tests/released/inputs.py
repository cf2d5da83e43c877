"""The images that a release is recorded on. Changing one invalidates what was recorded."""

from pathlib import Path

import numpy as np

from tests.pictures import class_folders, noise

GRID = """format = 1
dataset = "images"
model = "source"
recipe = "simclr"
method = ["atoms", "lora-2"]
steps = 2
episodes = 4
"""


def write_inputs():
    """In the current folder. Photos are BMP, since a grid's cell is named by the files' lengths."""
    class_folders(Path("images"), suffix="bmp")
    class_folders(Path("support"), classes=3, images=3, suffix="bmp")
    Path("grid.toml").write_text(GRID, encoding="utf-8")
    for sensor, write in SENSORS.items():
        for label, index in np.ndindex(3, 8):
            for part in ("images", "support")[: 1 + (index < 3)]:
                (folder := Path(f"{sensor}-{part}", f"class {label}")).mkdir(0o777, True, True)
                write(folder / str(index), levels(label, index))
    rows = [np.hstack([levels((y + x) % 3, 10 + 4 * y + x) for x in range(4)]) for y in range(3)]
    tagged(Path("scene"), np.vstack(rows))


def levels(label, index):
    """(8, 8, 6) of about 11 bits: the class's texture under noise."""
    texture, own = noise(8, 8, 6, seed=label), noise(8, 8, 6, seed=[label, index, 1])
    return 100 + texture.astype(np.uint16) * 4 + own.astype(np.uint16) * 3 + 20 * index


def geotiff(stem, values):
    import rasterio

    place = {"crs": "EPSG:32632", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000)}
    height, width, count = values.shape
    path = stem.with_suffix(".tif")
    file = rasterio.open(path, "w", "GTiff", width, height, count, dtype="uint16", **place)
    file.write(values.transpose(2, 0, 1))
    return file


def bands(stem, values):
    geotiff(stem, values).close()


def tagged(stem, values):
    """Reflectances, as Sentinel-2 stores them."""
    with geotiff(stem, values[..., :3] + 1000) as file:
        file.scales, file.offsets = (1e-4,) * 3, (-0.1,) * 3


def dicom(stem, values, **elements):
    import pydicom

    header = pydicom.Dataset()
    header.set_pixel_data(values[..., 0].copy(), "MONOCHROME2", 12, generate_instance_uid=False)
    header.update({"SOPClassUID": pydicom.uid.CTImageStorage, "SOPInstanceUID": "1.2", **elements})
    header.save_as(stem.with_suffix(".dcm"), enforce_file_format=True)


def ct(stem, values):
    """In Hounsfield units, with one window for the set."""
    units = {"RescaleSlope": 1, "RescaleIntercept": -1024, "RescaleType": "HU"}
    dicom(stem, values, Modality="CT", WindowCenter=40, WindowWidth=900, **units)


def mr(stem, values):
    """Of no unit, each with a window of its own."""
    dicom(stem, values, Modality="MR", WindowCenter=int(values.mean()), WindowWidth=1200)


SENSORS = {write.__name__: write for write in (bands, tagged, ct, mr)}
