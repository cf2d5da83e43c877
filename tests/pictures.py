"""Small image files for tests."""

import numpy as np
from PIL import Image


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def save(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(8, 8, 3) if pixels is None else pixels).save(path, **options)
    return path


def class_folders(root, classes=5, images=30, suffix="png"):
    """Each class is one texture under noise."""
    for label in range(classes):
        for index in range(images):
            pixels = noise(8, 8, 3, seed=label) // 4 + noise(8, 8, 3, seed=[label, index, 1]) // 2
            save(root / f"class {label}" / f"{index}.{suffix}", pixels)
    return root


def part(seed, height=64, width=64, spot=None):
    """A grey grain, with any dark `spot` at these shares of its width and height."""
    pixels = 120 + noise(height, width, seed=seed) // 8
    if spot:
        x, y = round(spot[0] * width), round(spot[1] * height)
        pixels[y - 4 : y + 4, x - 4 : x + 4] = 0
    return pixels
