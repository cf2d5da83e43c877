"""The table of time and memory in docs/results.md.

    python -m bench.scale [PATTERN ...]

Runs each command that matches a pattern (default: all) in a fresh process, on images that it makes.
It needs 16 GB of free disk space.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

CLASSES = 10
PHOTO = 4000, 3000
PHOTOS = 16  # of each format
SMALL_SETS = {"10k": 10_000, "100k": 100_000}
PREDICT = "--model resnet18.a1_in1k --support support --size 48 --no-cache"
SUGGEST = "suggest 100k --model resnet18.a1_in1k --size 32 --count 40"  # the second use is cached
SIMCLR = "--size 224 --recipe simclr --steps 3"
RESNET = "--model resnet18.a1_in1k"
COMMANDS = (
    *(f"adapt {name}" for name in ("1350", "100k")),
    "adapt 1350 --size 224",
    *(f"adapt {name} {RESNET} --size 48 --steps 10" for name in SMALL_SETS),
    *(f"adapt {name} {SIMCLR}" for name in SMALL_SETS),
    f"adapt 100k {RESNET} --size 32 --steps 10 --max-images 8192",
    "run 100k --size 32 --steps 10",
    *(f"predict {name} {PREDICT}" for name in SMALL_SETS),
    SUGGEST,
    f"{SUGGEST} --support support",
    *(f"embed {name} --size 224 --no-cache" for name in ("jpeg", "png", "tiff16")),
    "adapt jpeg --size 224 --steps 3",
)
OUTPUTS = {"adapt": "out.safetensors", "predict": "out.csv", "embed": "out.npz", "run": "out"}
OUTPUTS["suggest"] = "todo.csv"


def scene(seed: int, size: tuple[int, int]) -> np.ndarray:
    """Smooth colours that depend on the class, under grain as from a sensor."""
    rng = np.random.default_rng(seed)
    shared = np.random.default_rng([seed % CLASSES, 1]).integers(120, size=(8, 8, 3))
    coarse = Image.fromarray((shared + rng.integers(120, size=(8, 8, 3))).astype(np.uint8))
    smooth = np.asarray(coarse.resize(size, Image.Resampling.BILINEAR))
    return smooth + rng.integers(12, size=smooth.shape, dtype=np.uint8)


def write_small(path: Path, seed: int) -> None:
    Image.fromarray(scene(seed, (64, 64))).save(path, quality=90)


def write_photo(path: Path, seed: int) -> None:
    if path.suffix == ".tif":
        tifffile.imwrite(path, scene(seed, PHOTO) * np.uint16(257), photometric="rgb")
    else:
        Image.fromarray(scene(seed, PHOTO)).save(path, quality=90, compress_level=1)


# The count, the distinct ones among them, the suffix and the writer.
SETS: dict[str, tuple[int, int, str, Callable[[Path, int], None]]] = {
    "support": (5 * CLASSES, 5 * CLASSES, "jpg", write_small),
    **{name: (count, count, "jpg", write_small) for name, count in SMALL_SETS.items()},
    "1350": (1350, 1350, "jpg", write_small),
    "jpeg": (PHOTOS, 2, "jpg", write_photo),
    "png": (PHOTOS, 1, "png", write_photo),
    "tiff16": (PHOTOS, 1, "tif", write_photo),
}


def make_set(name: str) -> None:
    count, distinct, suffix, write = SETS[name]
    paths = [Path(name, str(index % CLASSES), f"{index}.{suffix}") for index in range(count)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if index < distinct:
            write(path, index)
        else:
            path.hardlink_to(paths[index % distinct])


def measure(command: str) -> tuple[float, int]:
    """Processor seconds, and peak resident bytes."""
    words = command.split()
    for name in SETS.keys() & words:
        if not Path(name).exists():
            make_set(name)
    out = Path(tempfile.mkdtemp(dir="."), OUTPUTS[words[0]])
    arguments = [sys.executable, "-m", "dnc_ext", *words, "--device", "cpu", "--out", str(out)]
    to_stderr = [(os.POSIX_SPAWN_DUP2, 2, 1)]
    child = os.posix_spawn(sys.executable, arguments, os.environ, file_actions=to_stderr)
    _, status, usage = os.wait4(child, 0)
    if status:
        sys.exit(f"dnc {command} failed")
    return usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    patterns = parser.parse_args().patterns
    print("| `dnc` | Processor seconds | Peak memory, GB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for command in COMMANDS:
            if any(fnmatch(command, pattern) for pattern in patterns):
                seconds, peak = measure(command)
                print(f"| `{command}` | {seconds:.0f} | {peak / 1e9:.1f} |", flush=True)


if __name__ == "__main__":
    main()
