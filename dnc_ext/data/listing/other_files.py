"""The files of a tree that are not its images, though some have an image's content."""

import re
from collections import Counter
from collections.abc import Sequence

from dnc_ext.errors import counted, listed

# GDAL's and ERDAS's overviews and masks, which are TIFFs, and a camera's thumbnail of a video.
SIDECARS = ".ovr", ".msk", ".rrd", ".aux", ".thm"
BACKUP = re.compile(r"(~|_original|\.bak|\.orig)$")  # an editor's, or ExifTool's
# A camera's raw file is a TIFF too, whose readable page is only a preview.
RAW = ".dng", ".nef", ".nrw", ".cr2", ".arw", ".sr2", ".pef", ".srw", ".3fr", ".iiq", ".erf"
# Nobody takes these for images, so that they need no mention.
COMPANIONS = (
    *(".txt", ".md", ".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".xml", ".xmp", ".yaml", ".yml"),
    *(".html", ".log", ".ini", ".db", ".py", ".ipynb", ".npy", ".safetensors", ".checkpoint"),
    *(".onnx", ".tfw", ".jgw", ".pgw", ".j2w", ".wld", ".prj", ".rpb", ".imd", ".aae", ".ome"),
    *("dicomdir", "readme", "license", "/"),
)


def without_sidecars(names: Sequence[str]) -> list[str]:
    present = set(names)

    def is_sidecar(name: str) -> bool:
        backup = BACKUP.search(name)
        return name.lower().endswith(SIDECARS) or bool(backup and name[: backup.start()] in present)

    return [name for name in names if not is_sidecar(name)]


def left_out(names: Sequence[str], images: Sequence[str]) -> str:
    """Counts and names the other files that a user may have meant as images, if there are any."""
    others = sorted(n for n in set(names) - set(images) if not n.lower().endswith(COMPANIONS))
    if not others:
        return ""
    kinds = listed([f"{n:,} {kind}" for kind, n in Counter(map(_kind, others)).most_common()])
    return f"{counted(len(others), 'file')} in no format that is read ({kinds}): {listed(others)}"


def _kind(name: str) -> str:
    suffix = re.search(r"\.\w+(\.(gz|bz2|xz|zst))?$", name.lower())
    return suffix[0] if suffix else "without an extension"
