"""Readers of the benchmark's data sets whose labels are in a table."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from dnc_ext.data.labels.cells import read_rows
from dnc_ext.data.listing.entries import Entry, ListedSource
from dnc_ext.data.listing.folder import image_names
from dnc_ext.errors import InputError, failing_as, warn

CHESTX_CLASSES = (
    *("Atelectasis", "Cardiomegaly", "Effusion", "Infiltration"),
    *("Mass", "Nodule", "Pneumothorax"),
)
CHESTX_FINDINGS = {
    *CHESTX_CLASSES,
    *("Consolidation", "Edema", "Emphysema", "Fibrosis", "Hernia"),
    *("No Finding", "Pleural_Thickening", "Pneumonia"),
}
ISIC_CLASSES = ("MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC")
ISIC_TABLE = "ISIC2018_Task3_Training_GroundTruth"


def chestx(root: Path) -> ListedSource:
    """The images with exactly one finding, if it is one of the seven."""
    table = _file(root, "Data_Entry_2017.csv", "Data_Entry_2017_v2020.csv")
    labels = {}
    for where, (name, findings) in _rows(table, ["Image Index", "Finding Labels"]):
        if unknown := set(findings.split("|")) - CHESTX_FINDINGS:
            raise InputError(f"{where} has the unknown finding '{min(unknown)}'")
        if findings in CHESTX_CLASSES:
            labels[name] = findings
    folders = [root / "images", *sorted(root.glob("images_*/images"))]
    return ListedSource(_located(labels, folders, table), CHESTX_CLASSES)


def isic(root: Path) -> ListedSource:
    table = _file(root, f"{ISIC_TABLE}.csv", f"{ISIC_TABLE}/{ISIC_TABLE}.csv")
    labels = {}
    for where, (name, *marks) in _rows(table, ["image", *ISIC_CLASSES]):
        try:
            values = list(map(float, marks))
        except ValueError:
            values = []
        if sorted(values) != [0] * (len(ISIC_CLASSES) - 1) + [1]:
            raise InputError(f"{where} must have one 1 and otherwise 0, not {', '.join(marks)}")
        labels[f"{name}.jpg"] = ISIC_CLASSES[values.index(1)]
    inputs = root / "ISIC2018_Task3_Training_Input"
    return ListedSource(
        _located(labels, [inputs if inputs.is_dir() else root], table), ISIC_CLASSES
    )


def cars(root: Path) -> ListedSource:
    """Classes are numbers from 1. As in the benchmark, they sort as strings: 1, 10, 100, ..."""
    if not (root / "cars_train").is_dir() or (root / "car_ims").is_dir():
        entries = _cars(_file(root, "cars_annos.mat"), "relative_im_path", root / "car_ims")
        return ListedSource(entry._replace(name=f"{entry.label}/{entry.name}") for entry in entries)
    tables = {"cars_train": "cars_train_annos.mat", "cars_test": "cars_test_annos_withlabels.mat"}
    source = ListedSource(
        entry._replace(name=f"{entry.label}/{part}/{entry.name}")  # both count from 00001.jpg
        for part, table in tables.items()
        for entry in _cars(_file(root, table, f"devkit/{table}"), "fname", root / part)
    )
    warn(f"the files in {root} are not named as in car_ims/, so splits are not the published ones")
    return source


def _cars(table: Path, field: str, folder: Path) -> list[Entry]:
    from scipy.io import loadmat  # slow to import

    # The reader has no error type of its own.
    with failing_as(f"{table.name} is not a table of classes", Exception):
        rows = loadmat(table)["annotations"].ravel()
        labels = {Path(row[field].item()).name: str(int(row["class"].item())) for row in rows}
    return _located(labels, [folder], table)


def _file(root: Path, *names: str) -> Path:
    for name in names:
        if (root / name).is_file():
            return root / name
    raise InputError(f"there is no {names[0]}")


def _rows(table: Path, columns: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Where each row is, and its values in these columns. The first column names an image."""
    lines = read_rows(table)
    header = lines.pop(0)[1] if lines else []
    for column in columns:
        if header.count(column) != 1:
            raise InputError(
                f"{table.name} must start with a comma-separated header that has one '{column}'"
            )
    rows: dict[str, tuple[str, list[str]]] = {}
    for number, row in lines:
        where, cells = f"line {number} of {table.name}", dict(zip(header, row, strict=False))
        values = [cells.get(column, "") for column in columns]
        if values[0] in rows:
            raise InputError(f"{where} repeats the image '{values[0]}'")
        rows[values[0]] = where, values
    return list(rows.values())


def _located(labels: Mapping[str, str], folders: Iterable[Path], table: Path) -> list[Entry]:
    """Finds each file that the table names, at any depth in the folders."""
    paths = {
        name.rpartition("/")[2]: (folder, name)
        for folder in folders
        if folder.is_dir()
        for name in image_names(folder)
    }
    if missing := [name for name in labels if name not in paths]:
        raise InputError(
            f"{len(missing):,} of the {len(labels):,} images needed from {table.name} are "
            f"missing, such as '{missing[0]}'"
        )
    return [Entry(name, Path(*paths[name]), label) for name, label in labels.items()]
