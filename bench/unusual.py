"""The figures on unusual images in docs/results.md, and the picture of docs/how-to/unusual.md.

    python -m bench.unusual DATA [tiles] [leaves] [scenes] [picture] [--model NAME]

DATA holds `plantvillage` and `eurosat` as class folders, and `magnetic` with `images`, `masks` and
`groups.csv`. "Output" is the usual alternative: the distance to the nearest images by the model's
pooled output.
"""

import argparse
import csv
import random
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.ndimage import distance_transform_edt
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import Tensor, nn

from dnc_ext import embed, find_unusual
from dnc_ext.inference.unusual import Ranking
from dnc_ext.models import load_backbone
from dnc_ext.report.heat import heated

GOOD, COMMON, RARE = 40, 300, 15
NEAR_PIXELS = 10  # about a patch
PIXEL_STEP = 3  # of the masks, only every third row and column is scored


def tiles(model: nn.Module, data: Path) -> None:
    """Half of the groups are searched, with good images of the other half, on which the rules
    were chosen."""
    root = data / "magnetic"
    with (root / "groups.csv").open() as table:
        groups = {root / "images" / row["file"]: row["group"] for row in csv.DictReader(table)}
    random.Random(0).shuffle(order := sorted(set(groups.values())))
    files = [file for file, group in groups.items() if group in order[1::2]]
    others = [file for file in groups if file not in files and file.parent.name == "free"]
    good = random.Random(0).sample(others, GOOD)
    start = time.process_time()
    ranking = find_unusual(model, files, good, progress=False)
    seconds = (time.process_time() - start) / (len(files) + GOOD)
    kinds = np.array([Path(name).parent.name for name in ranking.names])
    bad, scores = kinds != "free", ranking.scores.numpy()
    flagged = scores > ranking.limit
    known, new = (F.normalize(embed(model, each, progress=False)) for each in (good, files))
    plain = auroc([file.parent.name != "free" for file in files], apart(new, known, 1))
    print(f"Magnetic tiles: {(~bad).sum()} good and {bad.sum()} faulty")
    print(f"  AUROC {auroc(bad, scores)}; output {plain}; {seconds:.2f} CPU seconds an image")
    for kind in sorted(set(kinds[bad])):
        own = ~bad | (kinds == kind)
        print(f"    {kind} {auroc(bad[own], scores[own])}")
    print(f"  flagged: {flagged[bad].mean():.1%} of faulty, {flagged[~bad].mean():.1%} of good")
    print(f"  {against_masks(ranking, root)}", flush=True)


def against_masks(ranking: Ranking, root: Path) -> str:
    """Over the pixels of all images together, the good ones too."""
    truths, heats, hits = [], [], []
    for rank, name in enumerate(ranking.names):
        file = root / "masks" / Path(name).relative_to(root / "images").with_suffix(".png")
        mask = np.asarray(Image.open(file)) > 0
        heat = F.interpolate(ranking.heat_maps[rank][None, None], mask.shape, mode="bilinear")
        truths.append(mask[::PIXEL_STEP, ::PIXEL_STEP].ravel())
        heats.append(heat[0, 0, ::PIXEL_STEP, ::PIXEL_STEP].ravel())
        if mask.any():
            x, y = (np.array(ranking.place(rank)) * mask.shape[::-1]).astype(int)
            hits.append(distance_transform_edt(~mask)[y, x] <= NEAR_PIXELS)
    truth, heat = np.concatenate(truths), np.concatenate(heats)
    return (
        f"pixels: AUROC {auroc(truth, heat)}, average precision "
        f"{100 * average_precision_score(truth, heat):.1f} where chance has "
        f"{100 * truth.mean():.1f}; the hottest patch is at the defect in {np.mean(hits):.1%}"
    )


def leaves(model: nn.Module, data: Path) -> None:
    """The rules were chosen on apple and grape leaves, and on another draw of all species."""
    folders = sorted((data / "plantvillage").iterdir())
    two = [each for each in folders if each.name.startswith(("Pepper", "Potato"))]
    for title, own in ("Pepper and potato leaves", two), ("Leaves of all species", folders):
        healthy = [each for each in own if "healthy" in each.name]
        rare_among(model, title, healthy, [each for each in own if each not in healthy])


def scenes(model: nn.Module, data: Path) -> None:
    """Here the rare images are of other kinds, and have no small fault."""
    folders = sorted((data / "eurosat").iterdir())
    common = [each for each in folders if each.name in ("Pasture", "SeaLake", "Industrial")]
    rare_among(model, "EuroSAT", common, [each for each in folders if each not in common])


def rare_among(model: nn.Module, title: str, common: list[Path], rare: list[Path]) -> None:
    files = drawn(common, COMMON) + (odd := drawn(rare, RARE))
    ranking = find_unusual(model, files, progress=False)
    found = [Path(name) in odd for name in ranking.names]
    rows = embed(model, files, size=ranking.tiling.size, progress=False)
    rows = F.normalize(rows - rows.mean(0))
    plain = auroc([file in odd for file in files], apart(rows, rows, len(files) // 10))
    print(
        f"{title}, {RARE} among {COMMON}: AUROC {auroc(found, ranking.scores)}; output {plain}; "
        f"{sum(found[:RARE])} of the first {RARE} are right",
        flush=True,
    )


def picture(model: nn.Module, data: Path) -> None:
    """The first diseased leaf of a few kinds, its heat map, and its nearest healthy one."""
    folders = sorted((data / "plantvillage").iterdir())
    kinds = "Apple___Black_rot", "Grape_Black_rot", "Pepper__bell___Bacterial", "Potato___Early"
    files = [min(each.iterdir()) for each in folders if each.name.startswith(kinds)]
    species = tuple(kind.partition("_")[0] for kind in kinds)
    healthy = [each for each in folders if each.name.startswith(species) and "healthy" in each.name]
    ranking = find_unusual(model, files, drawn(healthy, GOOD), progress=False)
    side, gap = 128, 4
    sheet = Image.new("RGB", (6 * (side + gap) + 3 * gap, 2 * side + gap), "white")
    for rank, heat in enumerate(ranking.heat_maps):
        own, nearest = (each.read(rank, side) for each in (ranking.images, ranking.nearest))
        for place, pixels in enumerate(
            [own, heated(own, heat.numpy(), ranking.usual_heat), nearest]
        ):
            row, column = divmod(rank, 2)
            left = (3 * column + place) * (side + gap) + 4 * gap * column
            sheet.paste(Image.fromarray(pixels), (left, row * (side + gap)))
    sheet.save(Path(__file__).parents[1] / "docs/how-to/unusual.jpg", quality=80, optimize=True)


def drawn(folders: Sequence[Path], count: int) -> list[Path]:
    return random.Random(1).sample(sorted(f for each in folders for f in each.iterdir()), count)


def apart(rows: Tensor, known: Tensor, neighbors: int) -> Tensor:
    return torch.cdist(rows, known).topk(neighbors, largest=False).values.mean(1)


def auroc(truth: Sequence[bool] | np.ndarray, scores: Tensor | np.ndarray) -> str:
    return f"{100 * roc_auc_score(truth, scores):.1f}"


PARTS = {part.__name__: part for part in (tiles, leaves, scenes, picture)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", default=["tiles", "leaves", "scenes"])
    parser.add_argument("--model", default="vit_small_patch14_dinov2")
    arguments = parser.parse_args()
    backbone = load_backbone(arguments.model)
    for name in arguments.parts:
        PARTS[name](backbone, arguments.data)
