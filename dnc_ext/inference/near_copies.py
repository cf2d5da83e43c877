"""Images that show the same thing: a burst's frames, a file saved again, overlapping crops.

Features cannot decide this, since a good model gives a whole class nearly the same ones. So they
only propose pairs, and the fine detail of two thumbnails must then agree at some shift.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.data import ImageSet, Labels

SIDE, REACH = 48, 16  # of a thumbnail, and the greatest shift, in its pixels
PADDED = (SIDE + REACH,) * 2  # so that no shift wraps around
NEIGHBORS = 3  # that each description proposes for an image
LEAF, TREES = 2048, 4  # past so many images, neighbours are sought within random parts of the set
BLOCK = 128  # images or pairs at a time
# A pair's detail must correlate this much, and by so many standard errors. docs/labeling.md has
# the measurement.
CORRELATION, EVIDENCE = 0.6, 9.0
# A chain with this share of two classes is linked by a background, and needs closer matches.
BACKGROUND_SHARE, CLOSER = 0.75, (0.8, 0.9, 0.97, 0.995, 2.0)

Matches = Callable[[Tensor], Tensor]  # pairs of rows (P, 2) → (P,), as `match` gives them


def thumbnails(images: ImageSet) -> Tensor:
    """(N, SIDE, SIDE) uint8, in grey."""
    return in_grey(images.quiet().pixels(SIDE, progress=False))  # whoever embeds them has warned


def in_grey(pixels: Tensor) -> Tensor:
    return torch.cat([part.float().mean(3).round().byte() for part in pixels.split(BLOCK)])


def near_copies(sets: Sequence[ImageSet], labels: Labels, features: Tensor | None = None) -> Tensor:
    """(N,): for each image of the `sets`, the first that a chain of copies links it to."""
    small, side = torch.cat([*map(thumbnails, sets)]), min(min(each.tile) for each in sets)
    return chains(small, labels.strata, features, side)


def chains(
    small: Tensor, labels: Tensor, features: Tensor | None = None, side: int = SIDE
) -> Tensor:
    """`near_copies` of `thumbnails`, whose images have this `side`."""

    def matches(pairs: Tensor) -> Tensor:
        return torch.cat([match(small[part], side) for part in pairs.split(BLOCK)])

    descriptions = [spectra(small)] + ([] if features is None else [features.float()])
    return chained(descriptions, matches, labels)


@torch.autocast("cpu", enabled=False)
def chained(descriptions: list[Tensor], matches: Matches, labels: Tensor) -> Tensor:
    """`chains` for a caller that keeps `spectra`, and what `match` said of each pair."""
    count, (pairs, strengths) = len(labels), _links(descriptions, matches)
    for least in CLOSER:
        firsts = linked(count, pairs)
        (chain, label), counts = torch.stack([firsts, labels]).unique(dim=1, return_counts=True)
        filled = chain[counts > BACKGROUND_SHARE * labels.bincount()[label]]
        kept = (filled.bincount(minlength=count)[firsts[pairs[:, 0]]] < 2) | (strengths > least)
        pairs, strengths = pairs[kept], strengths[kept]
    return linked(count, pairs)


@torch.autocast("cpu", enabled=False)
def spectra(small: Tensor) -> Tensor:
    return torch.cat([_spectrum(_detail(part)) for part in small.split(BLOCK)])


def _links(descriptions: list[Tensor], matches: Matches) -> tuple[Tensor, Tensor]:
    """The pairs (P, 2) that match, and their correlations."""
    links, strengths = torch.zeros(0, 2, dtype=torch.long), torch.zeros(0)
    tried = set[tuple[int, int]]()
    # A long burst's frames have only each other as neighbours, so later rounds take one of each.
    while len(rows := linked(len(descriptions[0]), links).unique()) > 1:
        proposed = torch.cat([rows[pairs] for d in descriptions for pairs in _neighbors(d[rows])])
        if not (new := {(min(pair), max(pair)) for pair in proposed.tolist()} - tried):
            break
        tried |= new
        pairs = torch.tensor(sorted(new))
        found = matches(pairs)
        if not (same := found > CORRELATION).any():
            break
        links, strengths = torch.cat([links, pairs[same]]), torch.cat([strengths, found[same]])
    return links, strengths


def units_of(firsts: Tensor, groups: Sequence[str | None] | None) -> Tensor:
    """(N,): a number that images share if they are held out together, as copies or as a group."""
    if groups is None:
        return firsts
    starts = dict[str, int]()
    mates = [starts.setdefault(group, row) if group else row for row, group in enumerate(groups)]
    return merged(firsts, torch.tensor(mates))


def units_in(images: ImageSet, features: Tensor | None = None) -> Tensor:
    return units_of(near_copies([images], images.labeling, features), images.labeling.groups)


def merged(*mates: Tensor) -> Tensor:
    """Each (N,) gives every row another that it belongs with. Returns the first of each chain."""
    rows = torch.arange(len(mates[0]))
    return linked(len(rows), torch.cat([torch.column_stack([rows, each]) for each in mates]))


def linked(size: int, pairs: Tensor) -> Tensor:
    """(size,): the first row that a chain of `pairs` (P, 2) links each row to."""
    if pairs[:, 0].equal(pairs[:, 1]):
        return torch.arange(size)
    from scipy.sparse import coo_matrix, csgraph  # slow to import

    graph = coo_matrix((np.ones(len(pairs)), tuple(pairs.T.numpy())), (size, size))
    _, parts = csgraph.connected_components(graph, directed=False)
    return torch.from_numpy(np.unique(parts, return_index=True)[1][parts])


def _blurred(x: Tensor, sigma: float) -> Tensor:
    steps = torch.arange(float(SIDE))
    weights = (-(((steps[:, None] - steps) / sigma) ** 2) / 2).softmax(1)
    weights = weights.where(weights > 1e-6, 0)  # denormal numbers are slow
    return weights @ x @ weights.T


def _detail(small: Tensor) -> Tensor:
    """Fine structure, of equal strength wherever it is more than a grey level, and 0 where flat.

    So the outline that a class shares counts for no more than the texture within and around it.
    """
    fine = _blurred(x := small.float(), 0.7) - _blurred(x, 1.4)
    return fine / (_blurred(fine.square(), 2) + 0.25).sqrt()


def _spectrum(detail: Tensor) -> Tensor:
    """A description that a small shift, a mirror or a quarter turn hardly changes."""
    window = torch.hann_window(SIDE, periodic=False).sqrt()
    sizes, low = torch.fft.fft2(detail * window * window[:, None]).abs(), torch.arange(SIDE // 4)
    folded = sizes[:, low][..., low] + sizes[:, -low][..., low]
    return F.normalize((folded + folded.mT).flatten(1))


def _neighbors(rows: Tensor) -> Iterator[Tensor]:
    """Pairs (P, 2) of each row with its nearest, in time N log N."""
    rows, random = F.normalize(rows - rows.mean(0)), torch.Generator().manual_seed(0)
    parts = [torch.arange(len(rows))] * (TREES if len(rows) > LEAF else 1)
    while parts:
        own = rows[part := parts.pop()]
        if len(part) > LEAF:
            along = own @ torch.randn(rows.shape[1], generator=random)
            parts += part[along.argsort()].chunk(2)
        else:
            cosines = (own @ own.T).fill_diagonal_(-2)
            nearest = part[cosines.topk(min(NEIGHBORS, len(part) - 1)).indices]
            yield torch.stack([part[:, None].expand_as(nearest), nearest], 2).flatten(0, 1)


@torch.autocast("cpu", enabled=False)
def match(pairs: Tensor, side: int) -> Tensor:
    """(P, 2, SIDE, SIDE) → (P,): the correlation, shifted or turned, or 0 if it may be chance."""
    evidence = EVIDENCE * max(SIDE / side, 1) ** 0.5  # smaller images agree more easily by chance
    a, b = _detail(pairs).unbind(1)
    turns = torch.stack([each.rot90(k, (1, 2)) for each in (b, b.flip(2)) for k in range(4)], 1)
    best = (turns.flatten(2) @ a.flatten(1)[..., None]).argmax(1)[:, 0]
    other = turns[torch.arange(len(b)), best.where(best > 0, 4)]  # the best turn, or the mirror
    found = [_agreement(a, each) for each in (b, other)]
    return torch.stack([r * (z > evidence) for r, z in found]).amax(0)


def _agreement(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The correlation of the overlap at the best shift, and its Fisher z in standard errors."""
    shifts = torch.arange(-REACH, REACH + 1)
    fa, fb = (torch.fft.rfft2(each, PADDED) for each in (a, b))
    products = torch.fft.irfft2(fa * fb.conj(), PADDED)[:, shifts][..., shifts]
    moved = torch.arange(SIDE) - shifts[:, None]
    inside = ((moved >= 0) & (moved < SIDE)).float()  # (shifts, SIDE): the rows that overlap
    ea, eb = (m @ x.square() @ m.T for x, m in ((a, inside), (b, inside.flip(0))))
    area = (ea * eb).sqrt().flatten(1).clamp(min=1e-6)  # in pixels that have detail
    r, at = (products.flatten(1) / area.clamp(min=1)).max(1)
    # Bartlett's formula: an edge, stripes or an enlarged image has few independent pixels.
    pa, pb = (F.normalize((f.real.square() + f.imag.square()).flatten(1), p=1) for f in (fa, fb))
    alike = (pa * pb).sum(1) * PADDED[0] * PADDED[1] / 2
    independent = area.gather(1, at[:, None])[:, 0] / alike.clamp(min=1)
    return r, r.clamp(max=0.9999).atanh() * independent.sqrt()
