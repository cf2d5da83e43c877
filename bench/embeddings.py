"""Draws the README's picture: the report's maps of a run's embeddings, before and after.

dnc run eurosat --out run --unlabeled 1350 --size 64 --steps 150
python -m bench.embeddings run docs/embeddings.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from dnc_ext import embed, load_adapter, load_images
from dnc_ext.models import load_backbone
from dnc_ext.report.charts import styled
from dnc_ext.report.embedding_map import choose_images, draw_map, embedding_maps


def main(run: str, picture: str) -> None:
    settings = json.loads(Path(run, "result.json").read_text(encoding="utf-8"))["settings"]
    _, labeled = load_images(settings["data"]).split(settings["unlabeled"])
    images = labeled.subset(choose_images(labeled.labels)[1])
    model = load_backbone(settings["model"])
    before = embed(model, images, size=settings["size"])
    after = embed(load_adapter(model, Path(run, "adapter.safetensors")), images)
    classes, *maps = embedding_maps(images.labels, before, after)
    with styled():
        figure = Figure((9, 3.3))
        titles = "Pretrained", "Adapted, without labels"
        for axes, shown, title in zip(figure.subplots(1, 2), maps, titles, strict=True):
            draw_map(axes, shown)
            axes.set_title(title, fontweight="bold")
        names = [f"{number} {images.classes[label]}" for number, label in enumerate(classes, 1)]
        figure.legend(axes.collections, names, loc="outside right center", markerscale=1.6)
        figure.savefig(picture, dpi=150, metadata={"Software": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
