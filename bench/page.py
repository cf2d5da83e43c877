"""The figures on `dnc label` in docs/results.md. Both ask its server for what the page asks.

    python -m bench.page played DATA RUNS    # DATA has EuroSAT's class folders
    python -m bench.page speed

RUNS keeps the scrambled pile and its adapter. Time the answers with OMP_NUM_THREADS=1.
"""

import argparse
import json
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from statistics import fmean, median, stdev
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression

from dnc_ext import load_images
from dnc_ext.adapt import adapter_info
from dnc_ext.commands.label import kept_model, ledger_of
from dnc_ext.commands.shared.encoding import embedded
from dnc_ext.commands.shared.stages import load_source, ready_model
from dnc_ext.data import Labels
from dnc_ext.inference.embedded import Embedded
from dnc_ext.inference.linear_layer import fit_layer
from dnc_ext.labeling.app import Page
from dnc_ext.labeling.marks import Mark
from dnc_ext.labeling.server import serving
from dnc_ext.labeling.session import Session
from dnc_ext.settings.everyday import Label

PAGE = 18  # images, as the page shows by default
PILE, LABELS, TRIALS = 2700, 40, 20
WIDTH, TIMED = 740, 9  # of the default model's features; labels that are timed


class User:
    """Labels each image of a page in turn with its true class."""

    def __init__(self, address: str, truth: list[str]) -> None:
        self.address, self.truth = urlsplit(address), truth
        self.connection = HTTPConnection(self.address.netloc)
        self.shown, self.seen, self.waiting = [], [], []

    def ask(self, path: str, **body: Any) -> Any:
        method, text = ("POST", json.dumps(body)) if body else ("GET", None)
        self.connection.request(method, self.address.path + path, text)
        response = self.connection.getresponse()
        assert response.status == 200, response.read()
        return json.load(response)

    def view(self) -> Any:
        return self.ask("view", view="next", shown=self.shown, seen=self.seen, count=PAGE)

    def next_image(self) -> int:
        if not self.waiting:
            self.shown, self.seen = [], self.seen + self.shown
            self.shown = [tile["row"] for tile in self.view()["coming"]]
            self.waiting = self.shown.copy()
        return self.waiting.pop(0)

    def label(self, row: int) -> None:
        self.ask("mark", marks=[{"row": row, "label": [self.truth[row]]}], added=self.truth[row])


@contextmanager
def sitting(pile: Embedded, truth: list[str]) -> Iterator[tuple[Session, User]]:
    with TemporaryDirectory(dir=".") as folder:  # on a disk, as a table is
        job, page = Label.of(images=Path(), out=Path(folder, "labels.csv")), Page()
        page.session = session = Session(pile, ledger_of(job, pile.images))
        with serving(page.app) as address, closing((user := User(address, truth)).connection):
            yield session, user


def scrambled(data: Path, folder: Path) -> list[str]:
    """Fills `folder` with random images under numbers, and returns their classes."""
    images = load_images(data)
    order = np.random.default_rng(0).permutation(len(images))[:PILE].tolist()
    folder.mkdir(parents=True, exist_ok=True)
    for number, path in enumerate(images.subset(order).paths):
        shutil.copyfile(path, folder / f"{number:04}{path.suffix}")
    return [images.labeling.names(position)[0] for position in order]


def played(data: Path, runs: Path) -> None:
    """The model adapts once. Each trial then has its own nine tenths of the pile."""
    truth = np.array(scrambled(data / "eurosat", runs / "pile"))
    job, images = (
        Label.of(images=runs / "pile", out=runs / "labels.csv"),
        load_images(runs / "pile"),
    )
    (adapted,) = embedded(job.encoding, kept_model(job, images), images)
    (plain,) = embedded(job.encoding, source_of(job), images)

    def accuracy(features: torch.Tensor, rows: list[int]) -> float:
        layer = fit_layer(features[rows], Labels.named(truth[rows].tolist()))
        right = np.array(layer.classes)[layer.best(features)[1]] == truth
        return 100 * np.delete(right, rows).mean()

    def usual(rows: list[int]) -> float:
        fitted = LogisticRegression(max_iter=1000).fit(plain.features[rows], truth[rows])
        return 100 * np.delete(fitted.predict(plain.features) == truth, rows).mean()

    scores = []
    for seed in range(TRIALS):
        drawn = np.random.default_rng(seed).permutation(PILE)[: 9 * PILE // 10].tolist()
        rows, random = sorted(drawn), drawn[:LABELS]
        part = Embedded(images.subset(rows), adapted.features[rows], adapted.structure[rows])
        with sitting(part, truth[rows].tolist()) as (session, user):
            for _ in range(LABELS):
                user.label(user.next_image())
            given = [rows[row] for row in session.rows_of(session.ledger.current().training)]
        assert len(given) == LABELS
        ours = [accuracy(adapted.features, each) for each in (given, random)]
        scores.append([*ours, accuracy(plain.features, given), usual(random)])
    titles = (
        "The page",
        "Random labels",
        "Its labels, un-adapted",
        "Un-adapted, random, scikit-learn",
    )
    print("| | Accuracy | Worst trial |\n|---|---|---|")
    for title, own in zip(titles, zip(*scores, strict=True), strict=True):
        print(f"| {title} | {fmean(own):.1f} ± {stdev(own):.1f} | {min(own):.1f} |")


def source_of(job: Label) -> torch.nn.Module:
    """The adapter's model, un-adapted, at the same size."""
    network = job.network.changed(adapter=job.adapter)
    size = adapter_info(job.adapter).preprocessing.size
    return ready_model(job.network.changed(size=size), load_source(network))


def made_up(folder: Path, count: int, classes: int) -> tuple[Embedded, list[str]]:
    """Classes that overlap, in features whose variance falls off as real ones' does. The files are
    links to 2,000 tiles of noise, which the estimate compares as it would real ones.
    """
    torch.manual_seed(0)
    for number in range(count):
        if number < 2000:
            pixels = torch.randint(256, (64, 64, 3), dtype=torch.uint8).numpy()
            Image.fromarray(pixels).save(folder / f"{number:06}.jpg")
        else:
            (folder / f"{number:06}.jpg").hardlink_to(folder / f"{number % 2000:06}.jpg")
    kinds, spread = torch.randint(classes, (count,)), torch.arange(1, WIDTH + 1) ** -0.5
    features = (torch.randn(classes, WIDTH)[kinds] + 1.5 * torch.randn(count, WIDTH)) * spread
    pile = Embedded(load_images(folder), features, torch.ones(count))
    return pile, [f"class {kind}" for kind in kinds.tolist()]


def speed() -> None:
    """Milliseconds from a label's request, by the CPU time of client and server together."""
    print(
        "| Images | Classes | Labels | Saved | Guesses and next images | Estimate | On the clock |"
    )
    print("|---|---|---|---|---|---|---|")
    for count in 10_000, 100_000:
        for classes, amounts in (10, (40, 200, 1000)), (50, (200,)):
            with TemporaryDirectory() as folder:
                pile, truth = made_up(Path(folder), count, classes)
                with sitting(pile, truth) as (session, user):
                    for amount in amounts:
                        times = " | ".join(f"{1000 * t:.0f}" for t in timed(session, user, amount))
                        print(f"| {count:,} | {classes} | {amount:,} | {times} |", flush=True)


def timed(session: Session, user: User, labels: int) -> list[float]:
    for name in set(user.truth):
        session.ledger.mark({}, name)
    marks = session.ledger.current()
    free = [row for row in range(2 * labels) if session.names[row] not in marks.training]
    added = free[: labels - len(marks.training)]
    session.ledger.mark({session.names[row]: Mark((user.truth[row],)) for row in added})
    user.view(), user.ask("estimate")
    times = []
    for _ in range(TIMED):
        row, clock, ends = user.next_image(), time.perf_counter(), [time.process_time()]
        user.label(row)
        ends.append(time.process_time())
        found = user.view()
        ends.append(time.process_time())
        estimate = user.ask("estimate")
        ends.append(time.process_time())
        times.append([*(end - ends[0] for end in ends[1:]), time.perf_counter() - clock])
        assert estimate["revision"] == found["session"]["revision"]
        assert estimate["rate"]["value"] > 0
        assert len(found["coming"]) == PAGE
        assert all(tile["guess"] for tile in found["coming"])
    return [median(column) for column in zip(*times, strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("table", choices=["played", "speed"])
    parser.add_argument("folders", type=Path, nargs="*")
    arguments = parser.parse_args()
    {"played": played, "speed": speed}[arguments.table](*arguments.folders)
