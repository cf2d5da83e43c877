"""What the commands ask of a checkpoint, before torch is imported."""

from pathlib import Path
from typing import NamedTuple

from dnc_ext import archive


class Summary(NamedTuple):
    steps: int
    writing: bool  # whether its job has begun to write its outputs


def summary_of(path: Path) -> Summary | None:
    """None if there is no checkpoint to read. Resuming from a damaged one says what is wrong."""
    manifest, shapes = archive.peek(path, "checkpoint") or ({}, {})
    steps = shapes.get("losses")
    return Summary(steps[0], manifest.get("writing") is True) if steps else None


def mark_writing(path: Path) -> None:
    with archive.reading(path, "checkpoint", 1) as part:
        archive.write(path, part._replace(manifest=part.manifest | {"writing": True}))
