"""Random pictures of no domain: shapes filled with textures and with scraps of photos."""

from functools import cache

import numpy as np
from PIL import Image, ImageDraw

MOST_SHAPES = 40
PHOTO_SHARE, PLAIN_SHARE, SYMMETRIC_SHARE, HAZY_SHARE = 0.5, 0.3, 0.3, 0.35


def collages(rng: np.random.Generator, size: int, count: int) -> np.ndarray:
    """Drawing costs more than embedding, so each serves again, on its side and in other colours."""
    drawn = np.stack([collage(rng, size) for _ in range(-(-count // 2))])
    return np.concatenate([drawn, np.roll(drawn.swapaxes(1, 2), 1, axis=3)])[:count]


def collage(rng: np.random.Generator, size: int) -> np.ndarray:
    """(size, size, 3) uint8. It has what objects have: outlines, parts and, at times, symmetry."""
    side = 3 * size // 2  # drawn larger, for smooth edges
    if rng.random() < PLAIN_SHARE:
        canvas = _flat(rng.uniform(150, 300) + rng.normal(0, 15, 3), side)
    else:
        canvas = _texture(rng, side)
    fills = [*(_texture(rng, side) for _ in range(3)), _flat(np.full(3, rng.uniform(0, 50)), side)]
    symmetric = rng.random() < SYMMETRIC_SHARE
    for number in range(int(2 * (MOST_SHAPES / 2) ** rng.random())):
        mask, fill = _shape(rng, side, (1 + number) ** -0.5), fills[rng.integers(len(fills))]
        canvas.paste(fill, mask=mask)
        if symmetric:
            canvas.paste(fill, mask=mask.transpose(Image.Transpose.FLIP_LEFT_RIGHT))
    pixels = np.asarray(canvas.resize((size, size), Image.Resampling.BILINEAR))
    if rng.random() < HAZY_SHARE:  # many domains have far less contrast than photos
        haze = rng.uniform(40, 190) + rng.normal(0, 20, 3)
        pixels = haze + 16 ** -rng.random() * (pixels - pixels.mean((0, 1)))
    return pixels.round().clip(0, 255).astype(np.uint8)


def _shape(rng: np.random.Generator, side: int, scale: float) -> Image.Image:
    mask = Image.new("L", (side, side))
    draw, kind, width = ImageDraw.Draw(mask), rng.random(), 1 + int(rng.random() * side / 20)
    centre = side * rng.normal(0.5, 0.17, 2)
    radii = side * scale * rng.uniform(0.15, 0.5) * rng.uniform(0.5, 1.3, 2)
    box = [*centre - radii, *centre + radii]
    if kind < 0.4:
        draw.ellipse(box, 255 if kind < 0.3 else None, 255, width)
    elif kind < 0.5:
        draw.rectangle(box, 255)
    elif kind < 0.7:
        points = centre + rng.normal(0, side / 6, (rng.integers(2, 5), 2))
        draw.line(points.ravel().tolist(), 255, width)
    else:
        angles = np.sort(rng.uniform(0, 2 * np.pi, rng.integers(3, 14)))
        rays = np.stack([np.cos(angles), np.sin(angles)], 1)
        points = centre + radii * rays * rng.uniform(0.65, 1.55, (len(rays), 1))
        draw.polygon(points.ravel().tolist(), 255)
    return mask.rotate(rng.uniform(-90, 90)) if rng.random() < 0.5 else mask


def _texture(rng: np.random.Generator, side: int) -> Image.Image:
    """A scrap of a photo; or one colour, or two that are mixed by noise or by waves."""
    if rng.random() < PHOTO_SHARE:
        return _scrap(rng, side)
    first, second = (
        _flat(rng.uniform(0, 255) + rng.normal(0, rng.uniform(0, 70), 3), side) for _ in range(2)
    )
    if (kind := rng.random()) < 0.25:
        return first
    mix = _noise(rng, side) if kind < 0.8 else _waves(rng, side)
    return Image.composite(first, second, Image.fromarray((255 * mix.clip(0, 1)).astype(np.uint8)))


def _noise(rng: np.random.Generator, side: int) -> np.ndarray:
    rows, columns = (2 ** rng.uniform(1, 6, 2)).astype(int)
    grid = rng.random((rows, rows if rng.random() < 0.6 else columns), np.float32)
    noise = np.asarray(Image.fromarray(grid).resize((side, side), Image.Resampling.BICUBIC))
    return 5 * noise - 2 if rng.random() < 0.3 else noise


def _waves(rng: np.random.Generator, side: int) -> np.ndarray:
    x, angle = np.linspace(0, 2 ** rng.uniform(2, 6.5), side), rng.uniform(0, np.pi)
    along, across = (x * np.cos(angle)).astype(np.float32), (x * np.sin(angle)).astype(np.float32)
    waves = np.sin(along + across[:, None])
    if rng.random() < 0.4:
        waves *= np.sin(along[:, None] - across)
    return 0.5 + rng.uniform(0.5, 2) * waves


def _scrap(rng: np.random.Generator, side: int) -> Image.Image:
    photo = _photos()[rng.integers(len(_photos()))]
    extent = min(photo.size) * rng.uniform(0.2, 1)
    left, top = rng.uniform(0, np.subtract(photo.size, extent))
    box = left, top, left + extent, top + extent
    scrap = photo.resize((side, side), Image.Resampling.BILINEAR, box)
    if rng.random() < 0.5:
        scrap = scrap.transpose(list(Image.Transpose)[rng.integers(len(Image.Transpose))])
    if rng.random() < 0.6:  # other hues, saturation and brightness
        saturation, gain = rng.random(), rng.uniform(0.7, 1.5)
        mixing = gain * (saturation * rng.permutation(np.eye(3)) + (1 - saturation) / 3)
        scrap = scrap.convert("RGB", tuple(np.c_[mixing, rng.normal(0, 20, 3)].ravel()))
    return scrap


def _flat(colour: np.ndarray, side: int) -> Image.Image:
    return Image.new("RGB", (side, side), tuple(colour.clip(0, 255).astype(int).tolist()))


@cache
def _photos() -> list[Image.Image]:
    """A building, a flower and a person: the samples that scikit-learn and matplotlib install."""
    from matplotlib.cbook import get_sample_data
    from sklearn.datasets import load_sample_images

    with Image.open(str(get_sample_data("grace_hopper.jpg", asfileobj=False))) as person:
        photos = [*map(Image.fromarray, load_sample_images().images), person]
        return [photo.reduce(2) for photo in photos]
