"""`find_unusual`: one pass over the images, of which only a bounded sample stays in memory."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from statistics import median

import torch
from torch import Tensor, nn

from dnc_ext import models
from dnc_ext.data import Images, ImageSet, as_image_set
from dnc_ext.data.alike import alike
from dnc_ext.data.decode.remarks import Facts
from dnc_ext.data.image_set import naming_all
from dnc_ext.data.splitting import shuffled
from dnc_ext.errors import UnreadableImages, counted, warn
from dnc_ext.inference.encoder import Encoder
from dnc_ext.inference.near_copies import SIDE, thumbnails
from dnc_ext.inference.unusual.holding_out import LEAST_IMAGES, among_good, among_unknown, limit_of
from dnc_ext.inference.unusual.patches import Seen, look_at, middle_positions
from dnc_ext.inference.unusual.ranking import Ranking
from dnc_ext.inference.unusual.tiling import Shapes, Tiling, size_for
from dnc_ext.inference.unusual.usual_patches import Finding
from dnc_ext.models import InputSpec
from dnc_ext.progress import Progress, progress_bar
from dnc_ext.settings import FALSE_ALARMS, TILES

SAMPLE_IMAGES, SAMPLE_BYTES = 1000, 2**29  # the most that are kept to learn from
WHOLE_POWER = 0.5  # without good images: how much the whole image's distance counts in its score

log = logging.getLogger(__name__)


@torch.no_grad()
def find_unusual(
    model: nn.Module,
    images: Images,
    good: Images | None = None,
    *,
    false_alarms: float = 0.05,
    size: int | None = None,
    tiles: int | None = None,
    skip_bad: bool = False,
    precision: str = "float32",
    progress: Progress = True,
) -> Ranking:
    """Ranks images by how unusual they are, and shows where.

    Args:
        model: A ConvNet or a vision transformer. DINOv2 serves best. A read-out plays no part.
        images: Those to rank.
        good: Images without a fault, to compare with. Without any, what is rare is unusual.
        false_alarms: The share of new good images that may be flagged.
        size: The input's side. By default 128 to 336, as the images' own size suggests.
        tiles: About how many an image is cut into. By default, up to 16 if it is large or long.
        skip_bad: Leaves out the images that cannot be read, with a warning.
        precision, progress: As for `embed`.

    Returns:
        The `names`, `scores`, `heat_maps` and `nearest` good images, with the most
        unusual first. With `good`, also the `limit`, and the names that are `flagged`.

    Raises:
        InputError: An image cannot be read, the model has no inner maps, or there are neither good
            images nor three different ones.

    Example:
        >>> ranking = find_unusual(model, load_images("parts"), load_images("good"))
        >>> print(ranking.flagged)
    """
    FALSE_ALARMS.require("false_alarms", false_alarms)
    TILES.check("tiles", tiles)
    middle_positions(models.backbone_of(model))  # refuses a model before the images are read
    given = [as_image_set(each) for each in (good, images) if each is not None]
    sets, shapes = _surveyed(models.input_spec_of(model, size), given, skip_bad, progress)
    known, new = sets[0], sets[-1]
    spec = models.input_spec_of(model, size or size_for(shapes))
    tiling, encoder = Tiling.of(shapes, spec.size, tiles), Encoder(model, spec, precision)
    log.info(_plan(len(new), None if good is None else len(known), tiling))

    def looking(at: ImageSet, positions: Sequence[int]) -> closing[Generator[Seen, None, None]]:
        return closing(look_at(encoder.taking(at.input_spec(spec)), at.subset(positions), tiling))

    order = shuffled(range(len(known)))
    with looking(known, order[:SAMPLE_IMAGES]) as seen:
        sample = _kept(seen, min(len(known), SAMPLE_IMAGES), progress)
    drawn = known.subset(order[: len(sample)])
    if len(drawn) < len(known):
        log.info(f"A random {len(drawn):,} of {len(known):,} images show what is usual")

    found: dict[int, Finding] = {}
    if good is None:
        memory, held_out = among_unknown(sample)
        found.update(zip(order, held_out, strict=False))
    else:
        memory, held_out = among_good(sample, thumbnails(drawn), round(median(map(min, shapes))))
    del sample
    rest = [position for position in range(len(new)) if position not in found]
    with looking(new, rest) as seen, progress_bar("Comparing", len(rest), progress) as advance:
        for position, image in zip(rest, seen, strict=True):
            found[position] = memory.compare(image)
            advance()

    power = WHOLE_POWER if good is None else 0
    scores = torch.tensor([found[p].spots * found[p].whole ** power for p in range(len(new))])
    ranks = scores.argsort(descending=True, stable=True).tolist()
    good_scores = torch.tensor([] if good is None else [each.spots for each in held_out])
    return Ranking(
        images=new.subset(ranks),
        scores=scores[ranks],
        heat_maps=[found[position].heat for position in ranks],
        nearest=drawn.subset([found[position].nearest for position in ranks]),
        limit=None if good is None else _limit(good_scores, false_alarms),
        good_scores=good_scores,
        usual_heat=median(each.spots for each in held_out or found.values()),
        tiling=tiling,
        skipped=list(dict.fromkeys(path for each in sets for path in each.skipped)),
    )


def _surveyed(
    own: InputSpec, sets: Sequence[ImageSet], skip_bad: bool, progress: Progress
) -> tuple[list[ImageSet], Shapes]:
    """Tries every image before the long work starts. Returns the sets, all read as the first one
    is, and the shapes of its images."""
    sets, readable = alike(own, *sets), []
    for position, images in enumerate(sets):
        spec = replace(images.input_spec(own), size=SIDE)
        try:
            with naming_all(spec, *([] if skip_bad else sets[position + 1 :])):
                readable.append((images, _shapes_of(images, spec, progress)))
        except UnreadableImages as error:
            if not skip_bad:
                raise
            images = images.without(error.causes).read_as(spec)
            readable.append((images, _shapes_of(images, spec, progress)))
    return [images for images, _ in readable], readable[0][1]


def _shapes_of(images: ImageSet, spec: InputSpec, progress: Progress) -> Shapes:
    shapes, remarks = [], images.remarks(spec)

    def note(name: str, facts: Facts) -> None:
        shapes.append((facts.width, facts.height))
        remarks.note(name, facts._replace(width=1, height=1))  # tiles suit any size and shape

    trial = images.subset(range(len(images)))
    trial.note = note
    with progress_bar("Reading", len(images), progress) as advance:
        for batch in trial.batches(spec, 16, progress=False):
            advance(len(batch))
    remarks.warn(len(images))
    return shapes


def _kept(images: Iterator[Seen], count: int, progress: Progress) -> list[Seen]:
    """As many of the `count` images as there is room for."""
    kept, room = [], SAMPLE_BYTES
    with progress_bar("Learning what is usual", count, progress) as advance:
        for image in images:
            kept.append(image)
            advance()
            if (room := room - image.patches.nbytes) < 0 and len(kept) >= LEAST_IMAGES:
                break
    return kept


def _limit(scores: Tensor, false_alarms: float) -> float | None:
    if not len(scores):
        warn("one good image cannot set a limit, so the images are ranked and none is flagged")
        return None
    if (least := 1 / (len(scores) + 1)) > false_alarms:
        warn(
            f"with only {len(scores):,} different good images, up to {100 * least:.2g}% of new "
            f"good ones may be flagged, not {100 * false_alarms:g}%"
        )
    return limit_of(scores, false_alarms)


def _plan(images: int, good: int | None, tiling: Tiling) -> str:
    others = "each other" if good is None else counted(good, "good image")
    cut = f", in {tiling.across}×{tiling.along} tiles" * (tiling.along > 1)
    return f"Comparing {counted(images, 'image')} with {others}, at size {tiling.size}{cut}"
