"""A picture of one episode: TDM's channel weights, and where the weighted channels respond."""

from typing import Any, NamedTuple

import torch
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from torch import Tensor

from dnc_ext import models
from dnc_ext.commands.eval import load_subject
from dnc_ext.commands.shared.outputs import Outputs
from dnc_ext.errors import InputError
from dnc_ext.fewshot import Head, sample_episodes
from dnc_ext.files import writing_atomically
from dnc_ext.models.maps import FeatureMaps
from dnc_ext.settings.research import Explain

SHOWN_SIZE = 128  # pixels
CELL_INCHES, WEIGHT_CELLS = 1.15, 4


class Explanation(NamedTuple):
    """For N classes of K shots, each followed by one query."""

    weights: Tensor  # (N, d): between each class and its own query
    plain: Tensor  # (N, K + 1, h, w): the norm over the channels at each position
    weighted: Tensor  # the same, of the weighted channels
    guesses: Tensor  # (N,)


@torch.no_grad()
def explain(head: Head, maps: Tensor) -> Explanation:
    """`maps` is (N, K + 1, d, h, w)."""
    support, query = maps[:, :-1], maps[:, -1]
    weights = head.channel_weights(support, query).diagonal().T
    channels = head.compared(head.encode(maps))  # (N, K + 1, r, d)
    plain, weighted = (
        each.norm(dim=-1).unflatten(-1, maps.shape[-2:]).cpu()
        for each in (channels, channels * weights[:, None, None])
    )
    return Explanation(weights.cpu(), plain, weighted, head(support, query).argmax(1).cpu())


def execute(job: Explain) -> dict[str, Any]:
    outputs, (model, head, images, _) = Outputs(job), load_subject(job, job.skip_bad)
    if head is None or head.tdm is None:
        raise InputError(f"the head {job.head} has no TDM, and so no channel weights to draw")
    labels, spec = images.labeling.indices, images.input_spec(model)
    drawn = sample_episodes(
        labels, images.classes, job.shots, ways=job.ways, queries=1, episodes=2, seed=job.seed
    )
    positions = torch.cat([drawn.support[0], drawn.query[0]], 1)
    chosen = images.subset(positions.flatten().tolist())
    pixels = chosen.store(spec, progress=False)[:].to(models.device_of(model))
    with torch.no_grad():
        maps = FeatureMaps(model)(spec.normalize(pixels))
    found = explain(head.eval(), maps.unflatten(0, positions.shape))
    classes = [images.classes[label] for label in labels[positions[:, 0]]]
    photos = chosen.pixels(SHOWN_SIZE, progress=False)[:].unflatten(0, positions.shape)
    with outputs.writing(), writing_atomically(job.out) as file:
        draw(found, photos, classes).savefig(file, format=job.out.suffix[1:].lower(), dpi=110)
    return job.result() | {
        "out": job.out,
        "classes": classes,
        "guesses": [classes[guess] for guess in found.guesses],
        "weights": found.weights.tolist(),
    }


def draw(found: Explanation, photos: Tensor, classes: list[str]) -> Figure:
    """A row for each class. `photos` is (N, K + 1, size, size, 3)."""
    ways, count = photos.shape[:2]
    inches = CELL_INCHES * (3 * count + WEIGHT_CELLS), (CELL_INCHES + 0.25) * ways + 0.5
    figure = Figure(inches, layout="constrained")
    figure.suptitle(
        "Where the weighted channels respond. Red: TDM raises it; blue: it lowers it", fontsize=11
    )
    grid = figure.subplots(ways, 3 * count + 1, width_ratios=[1] * 3 * count + [WEIGHT_CELLS])
    order = found.weights.mean(0).argsort(descending=True)
    changes = (found.weighted / found.plain).log().nan_to_num(0, 0, 0)
    changes -= changes.mean((2, 3), keepdim=True)  # against the rest of the same image
    diverging = {"cmap": "RdBu_r", "norm": CenteredNorm(0, max(1e-3, float(changes.abs().max())))}
    for way, (*cells, bars) in enumerate(grid):
        verdict = "right" if found.guesses[way] == way else f"taken for {found.guesses[way] + 1}"
        titles = [f"shot {shot}" for shot in range(1, count)] + [f"query: {verdict}"]
        for image, title in enumerate(titles):
            photo, heat, change = cells[3 * image : 3 * image + 3]
            _show(photo, title, photos[way, image])
            _show(heat, "weighted", photos[way, image], found.weighted[way, image], cmap="inferno")
            _show(change, "change", photos[way, image], changes[way, image], **diverging)
        weights = found.weights[way, order].numpy()
        bars.stairs(weights.clip(min=1), baseline=1, fill=True, color="tab:red")
        bars.stairs(weights.clip(max=1), baseline=1, fill=True, color="tab:blue")
        bars.set(xlim=(0, len(order)), ylim=(0, 2), xticks=[], yticks=[0, 1, 2])
        bars.tick_params(labelsize=8)
        name = "".join(char if char.isprintable() else "?" for char in classes[way])
        bars.set_title(f"{way + 1}. {name[:50]}", loc="left", fontsize=9, parse_math=False)
    bars.set_xlabel(f"weights of the {len(order)} channels, ordered by their mean", fontsize=9)
    return figure


def _show(
    axes: Axes, title: str, photo: Tensor, heat: Tensor | None = None, **colours: Any
) -> None:
    square = 0, 1, 1, 0
    if heat is None:
        axes.imshow(photo.numpy(), extent=square)
    else:
        axes.imshow(photo.float().mean(-1).numpy(), cmap="gray", extent=square)
        axes.imshow(heat.numpy(), alpha=0.7, interpolation="bicubic", extent=square, **colours)
    axes.set_title(title, fontsize=8)
    axes.set_axis_off()
