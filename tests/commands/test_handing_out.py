"""The files that commands hand to users: pictures, sorted copies, and several at once."""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image

from dnc_ext.commands.shared.outputs import Outputs
from dnc_ext.errors import DncError, InputError
from dnc_ext.files import write_atomically
from dnc_ext.settings.everyday import Map
from tests.disk import full_disk
from tests.pictures import noise, save

SECRET = "Doe^Jane"


def save_dicom(path, values):
    file = pydicom.Dataset()
    file.PatientName, file.SOPClassUID = SECRET, pydicom.uid.CTImageStorage
    file.SOPInstanceUID = "1.2.3"
    file.set_pixel_data(values[..., 0].copy(), "MONOCHROME2", 16, generate_instance_uid=False)
    file.save_as(path.with_suffix(".dcm"), enforce_file_format=True)


def save_bands(path, values):
    options = {"photometric": "minisblack", "planarconfig": "contig", "description": SECRET}
    tifffile.imwrite(path.with_suffix(".tif"), values, metadata=None, **options)


def save_photo(path, values):
    exif = Image.Exif()
    exif.update({315: SECRET, 274: 6})  # the artist, and a quarter turn
    save(path.with_suffix(".jpg"), (values[..., :3] // 16).astype(np.uint8), exif=exif)


def fill_pile(write=save_photo):
    Path("pile").mkdir()
    for label in range(2):
        for index in range(6):
            values = noise(12, 16, 5, seed=label).astype(np.uint16) * 8
            write(
                Path("pile", f"{label}-{index}"), values + noise(12, 16, 5, seed=[label, index, 1])
            )


def sort(pictures, folder):
    for path in sorted(pictures):
        Path(folder, path.name[0]).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, Path(folder, path.name[0]))


@pytest.fixture
def run(dnc, weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dnc_ext.data.listing.stand_ins.cache_folder", lambda: tmp_path / "cache")
    return lambda line: dnc(*shlex.split(line), "--model", weights, "--size", 16)


@pytest.mark.parametrize(
    ("write", "flags", "shape"),
    [
        (save_dicom, "", (16, 12)),
        (save_bands, "--bands 5,2,1", (16, 12)),
        (save_photo, "", (12, 16)),
    ],
)
def test_labelers_get_pictures_that_count_as_their_originals(run, tmp_path, write, flags, shape):
    fill_pile(write)
    assert run(f"suggest pile --count 7 --out todo {flags}").status == 0
    pictures = list(Path("todo").iterdir())
    for path in pictures:
        with Image.open(path) as picture:
            assert (picture.format, picture.size, picture.mode) == ("PNG", shape, "RGB")
        assert not any(
            text.encode() in path.read_bytes() for text in (SECRET, str(tmp_path), "pile")
        )
    sort(pictures, "labeled")
    sort([next(Path("pile").glob(f"{path.stem}.*")) for path in pictures], "originals")

    def predictions(images, support):
        ending = run(f"predict {images} --support {support} --json {flags}")
        return json.loads(ending.out)["predictions"]

    right = predictions("pile", "originals")
    assert predictions("pile", "labeled") == right
    left = json.loads(run(f"suggest pile --count 99 --support labeled --json {flags}").out)
    assert len({Path(name).stem for name in (*left["suggestions"], *pictures)}) == 12
    assert len(left["suggestions"]) == 5

    Path("pile").rename("moved")
    without = run(f"check labeled {flags}")
    assert without.status == 0 if write is save_photo else "has moved" in without.refusal
    assert predictions("moved", "labeled") == right


def test_folders_that_are_no_classes(run):
    fill_pile()
    sort(Path("pile").glob("?-[01].*"), "labeled")
    for name in "NA", "N/A", "unfamiliar":
        save(Path("labeled", name, "0.png"))
    assert run("suggest pile --count 3 --support labeled --out labeled/more").status == 0
    ending = run("predict pile --support labeled --json")
    assert json.loads(ending.out)["classes"] == ["0", "1"]
    assert "not yet sorted" in "".join(ending.log)


def test_the_hint_keeps_the_earlier_labels(run):
    fill_pile()
    Path("round 1.csv").write_text("shot,kind\n0-0,a\n1-0,b\n")
    flags = "--labels 'round 1.csv' --file-column shot --class-column kind"
    hint = run(f"suggest pile --count 1 {flags} --out 2.csv").log[-1].partition("back with ")[2]
    Path("2.csv").write_text(Path("2.csv").read_text().replace('""', "c"))
    assert json.loads(run(f"predict pile {hint} --json").out)["classes"] == ["a", "b", "c"]
    assert str(Path.cwd()) not in Path("2.html").read_text()


@pytest.mark.parametrize(("flag", "linked"), [("", False), ("--copy", False), ("--link", True)])
def test_sorting_copies_unless_asked_to_link(run, flag, linked):
    fill_pile()
    sort(Path("pile").glob("?-0.*"), "labeled")
    assert run(f"predict pile --support labeled --sort-into to --out to/a.csv {flag}").status == 0
    assert [path.samefile(f"pile/{path.name}") for path in Path("to").glob("*/*")] == [linked] * 12
    assert len(Path("to/a.csv").read_text().splitlines()) == 13


@pytest.fixture
def job(tmp_path):
    return Map(scene=Path("scene.tif"), support=Path("tiles"), out=tmp_path / "map.tif")


def write_all(job, sizes=(10, 1000)):
    with Outputs(job).writing():
        for path, size in zip(job.files, sizes, strict=True):
            write_atomically(path, bytes(size))


def test_a_disk_that_fills_between_two_files_leaves_neither(job, tmp_path):
    with full_disk(500), pytest.raises(DncError, match=r"cannot write .*map\.png"):
        write_all(job)
    assert not list(tmp_path.iterdir())
    write_all(job)
    assert sorted(tmp_path.iterdir()) == sorted(job.files)


def test_a_failed_rename_takes_back_the_first_file(job, tmp_path, monkeypatch):
    def replace(partial, path):
        if path == job.files[1]:
            raise OSError("no room in the folder")
        partial.rename(path)

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(DncError, match="no room"):
        write_all(job)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("edited", [False, True])
def test_a_kill_between_two_renames_does_not_block_the_rerun(job, tmp_path, edited):
    if not (child := os.fork()):
        try:
            Path.replace = lambda own, path: own.rename(path) if path == job.out else os._exit(0)
            write_all(job)
        finally:
            os._exit(1)
    assert (os.waitpid(child, 0)[1], [path.exists() for path in job.files]) == (0, [True, False])
    if edited:
        job.out.write_text("the user's own")
        with pytest.raises(InputError, match="already exists"):
            write_all(job)
    else:
        write_all(job, (20, 30))
        assert [path.stat().st_size for path in sorted(tmp_path.iterdir())] == [30, 20]
