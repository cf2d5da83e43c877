"""Which images each view of the page shows, in which order, and what it says of each."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.data.labels.cells import spelled
from dnc_ext.errors import counted
from dnc_ext.inference.feature_rows import ROWS
from dnc_ext.inference.near_copies import merged
from dnc_ext.labeling.marks import Marks
from dnc_ext.labeling.session import Session

CHANCES = 8  # the likeliest classes that a tile offers

Chances = dict[str, float]  # the likeliest class first


@dataclass(frozen=True)
class Asked:
    view: str
    of: str | int | None  # a class's name, or an image's row
    shown: list[int]  # the rows on the page now
    seen: list[int]  # those of the pages before
    count: int  # for the next page


@dataclass
class Listing:
    rows: Tensor  # all that the view has, in its order
    note: Callable[[int], str | None] = lambda row: None
    doubts: Mapping[int, Chances] = field(default_factory=dict)  # what speaks against a label
    searching: str | None = None


def view(session: Session, marks: Marks, asked: Asked) -> dict[str, Any]:
    """The tiles that are shown, as they stand now, and those of the next page."""
    listing = VIEWS[asked.view](session, marks, asked)
    rest = listing.rows[~torch.isin(listing.rows, _index(asked.shown + asked.seen))]
    if asked.view == "next":
        coming = _most_useful(session, marks, asked, rest)
    else:
        coming = rest[: asked.count].tolist()
    # A guess would lead the eye, and the test would flatter it.
    tiles = _tiles(session, marks, asked.shown + coming, listing, guessing=asked.view != "test")
    return {
        "tiles": tiles[: len(asked.shown)],
        "coming": tiles[len(asked.shown) :],
        "left": len(rest),
        "searching": listing.searching,
    }


def _most_useful(session: Session, marks: Marks, asked: Asked, among: Tensor) -> list[int]:
    """What waits on the page or was passed over counts as known, or its like would come next."""
    marked = session.rows_of([name for name in marks.by_name if name not in marks.tests])
    known = session.chooser.images.take(_index(sorted({*marked, *asked.shown, *asked.seen})))
    return session.chooser.choose(asked.count, known, session.doubt(marks), among)


def _tiles(
    session: Session, marks: Marks, rows: list[int], listing: Listing, guessing: bool
) -> list[dict[str, Any]]:
    layer = session.layer(marks) if guessing else None
    found = layer(session.pile.features[rows]).tolist() if layer else [[]] * len(rows)

    def tile(row: int, own: list[float]) -> dict[str, Any]:
        mark = marks.of(session.names[row])
        pairs = zip(layer.classes, own, strict=True) if layer and not mark.test else ()
        chances, guess = dict(sorted(pairs, key=lambda pair: -pair[1])), None
        chances = listing.doubts.get(row, chances)  # a fit to this very label would only repeat it
        if chances and (mark.label is None or row in listing.doubts):
            likely = [name for name in chances if chances[name] > 0.5]
            guess = likely if session.ledger.multi_label else [*chances][:1]
        given = [*(mark.label or ()), *(guess or ())]
        return {
            "row": row,
            "name": spelled(session.names[row]),
            "label": mark.label,
            "skipped": mark.skipped,
            "guess": guess,
            "others": [name for name in [*chances][:CHANCES] if name not in given],
            "chances": [*chances.items()][: CHANCES + len(given)],
            "note": listing.note(row) or ("test" if mark.test and guessing else None),
        }

    return list(map(tile, rows, found))


def _unmarked(session: Session, marks: Marks, asked: Asked) -> Listing:
    return Listing(session.free(session.rows_of(marks.by_name)).nonzero()[:, 0])


def _test(session: Session, marks: Marks, asked: Asked) -> Listing:
    """One fixed order, so that each sitting goes on with the same sample."""
    order = torch.randperm(len(session.names), generator=torch.Generator().manual_seed(1))
    return Listing(order[session.free(session.rows_of(marks.by_name))[order]])


def _labeled(session: Session, marks: Marks, asked: Asked) -> Listing:
    labels = marks.tests | marks.training
    names = [name for name in reversed([*marks.by_name]) if name in labels]
    if asked.of is None:
        return Listing(_index(session.rows_of(names)))
    rows = _index(session.rows_of([name for name in names if asked.of in labels[name]]))
    chances, _ = _chances_of(session, marks, str(asked.of), session.pile.features[rows])
    return Listing(rows[chances.argsort(stable=True)])


def _skipped(session: Session, marks: Marks, asked: Asked) -> Listing:
    names = [name for name, mark in marks.by_name.items() if mark.label is None]
    return Listing(_index(session.rows_of(names[::-1])))


def _of_class(session: Session, marks: Marks, asked: Asked) -> Listing:
    chances, is_member = _chances_of(session, marks, str(asked.of), session.pile.features)
    is_member[session.rows_of(marks.by_name)] = False
    is_member[_labeled(session, marks, asked).rows] = True
    rows = is_member.nonzero()[:, 0]
    return Listing(rows[chances[rows].argsort(stable=True)])


def _chances_of(
    session: Session, marks: Marks, name: str, features: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's chance of the class `name`, and whether that is its guess."""
    if not (layer := session.layer(marks)) or name not in layer.classes:
        return torch.zeros(len(features)), torch.zeros(len(features), dtype=torch.bool)
    own, best = [], []
    for chances in map(layer, features.split(ROWS)):
        own.append(chances[:, layer.classes.index(name)].clone())
        best.append(own[-1] > 0.5 if layer.multi_label else own[-1] == chances.amax(1))
    return torch.cat(own), torch.cat(best)


def _wrong(session: Session, marks: Marks, asked: Asked) -> Listing:
    doubts: dict[int, Chances] = {}
    for each in session.suspects(marks):
        if not session.ledger.multi_label:
            doubts[session.rows[each.file]] = {each.guess: each.confidence}
            continue
        label = dict.fromkeys(marks.training[each.file], 1.0)
        own = doubts.setdefault(session.rows[each.file], label)
        is_lacking = each.label == f"no {each.guess}"
        own |= {each.guess: each.confidence} if is_lacking else {each.label: 1 - each.confidence}
    return Listing(_index(list(doubts)), doubts=doubts)


def _similar(session: Session, marks: Marks, asked: Asked) -> Listing:
    features, row = session.pile.features, int(asked.of or 0)
    cosines = features @ F.normalize(features[row], dim=0) / features.norm(dim=1).clamp(min=1e-12)
    cosines[row] = 2  # before its copies
    return Listing(cosines.argsort(descending=True, stable=True), {row: "like this"}.get)


def _duplicates(session: Session, marks: Marks, asked: Asked) -> Listing:
    """Equal images at once, and near copies when the search has ended."""
    search, sets = session.search(), defaultdict(list)
    doing = search.doing
    firsts = session.firsts if search.firsts is None else merged(session.firsts, search.firsts)
    rows = (firsts.bincount()[firsts] > 1).nonzero()[:, 0]
    for row, first in zip(rows.tolist(), firsts[rows].tolist(), strict=True):
        sets[first].append(row)

    def agrees(own: list[int]) -> bool:
        return len({marks.of(session.names[row]).label for row in own} - {None}) < 2

    notes = {
        row: f"set {number}: {counted(len(own), 'file')}"
        for number, own in enumerate(sets.values(), 1)
        for row in own
    }
    order = [row for own in sorted(sets.values(), key=agrees) for row in own]
    return Listing(_index(order), notes.get, searching=doing)


def _index(rows: list[int]) -> Tensor:
    return torch.tensor(rows, dtype=torch.long)


VIEWS: dict[str, Callable[[Session, Marks, Asked], Listing]] = {
    "next": _unmarked,
    "labeled": _labeled,
    "wrong": _wrong,
    "duplicates": _duplicates,
    "test": _test,
    "skipped": _skipped,
    "class": _of_class,
    "similar": _similar,
}
