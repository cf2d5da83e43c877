"""What `dnc eval` and `dnc explain` look at. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path

from dnc_ext.errors import InputError
from dnc_ext.pipelines.job import Job, check_ranges

# The protocols' (episodes, queries a class): the cross-domain benchmark's, and the heads'.
CLASSIFIER_EPISODES = 600, 15
HEAD_EPISODES = 10_000, 16


@dataclass(frozen=True, kw_only=True)
class ScoringJob:
    data: Path
    labels: Path | None = None
    model: str | None = None  # None is the adapter's or the head's, or else the default
    weights: Path | None = None
    adapter: Path | None = None
    head: str | None = None  # a name, or a file
    classifier: str | None = None
    layout: str | None = None
    all_classes: bool = False
    size: int | None = None
    ways: int = 5
    shots: tuple[int, ...] = (1, 5)
    queries: int | None = None
    episodes: int | None = None
    seed: int = 0
    device: str = Job.device

    def check(self) -> None:
        check_ranges(self)
        if self.head and self.classifier:
            raise InputError("give --head or --classifier, not both")
