"""What `dnc adapt` and `dnc run` are asked to do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dnc_ext.errors import InputError
from dnc_ext.pipelines.outputs import Outputs, check_suffix

RANGES = {
    "size": (8, 1024),
    "steps": (1, 10**9),
    "seed": (0, 2**32 - 1),
    "batch_size": (2, 2**16),
    "episodes": (2, 10**5),
    "labeled_per_class": (1, 10**9),
    "source_per_class": (1, 10**9),
}


@dataclass(frozen=True, kw_only=True)
class AdaptJob:
    out: Path
    data: Path | None = None  # None is the built-in digits
    model: str = "resnet18.a1_in1k"
    weights: Path | None = None
    method: str = "atoms"
    recipe: str = "neighbors"
    size: int | None = None
    steps: int | None = None
    seed: int = 0
    device: str = "auto"
    algorithm: str = "auto"
    l1: float = 1e-6
    batch_size: int | None = None
    flip: bool | None = None  # None flips any images but the digits
    rotate: bool = False
    protocol: str = "paper"
    source: Path | None = None
    source_per_class: int | None = None

    @property
    def adapter_path(self) -> Path:
        return self.out

    @property
    def checkpoint_path(self) -> Path:
        return self.out.with_suffix(".checkpoint")

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.adapter_path,)

    def check(self) -> Outputs:
        """Refuses what can be known at once. Creates nothing."""
        check_ranges(self)
        check_suffix(self.adapter_path, ".safetensors")
        if self.source_per_class and not self.source:
            raise InputError("--source-per-class needs --source")
        return Outputs.claim(self.checkpoint_path, *self.files)


@dataclass(frozen=True, kw_only=True)
class Job(AdaptJob):
    labels: Path | None = None
    layout: str | None = None
    unlabeled: float = 0.2
    classifier: str = "probe"

    @property
    def adapter_path(self) -> Path:
        return self.out / "adapter.safetensors"

    @property
    def result_path(self) -> Path:
        return self.out / "result.json"

    @property
    def report_path(self) -> Path:
        return self.out / "report.html"

    @property
    def checkpoint_path(self) -> Path:
        return self.out / "checkpoint.safetensors"

    @property
    def files(self) -> tuple[Path, ...]:
        return self.adapter_path, self.result_path, self.report_path

    def check(self) -> Outputs:
        if (self.layout or self.labels) and not self.data:
            raise InputError(f"--{'layout' if self.layout else 'labels'} needs the folder DATA")
        return super().check()


def check_ranges(job: object) -> None:
    for name, value in vars(job).items():
        check_range(name.removeprefix("split_"), value, f"--{name.replace('_', '-')}")


def check_range(name: str, value: Any, shown_as: str) -> None:
    if name in RANGES and value is not None:
        least, most = RANGES[name]
        if not least <= value <= most:
            raise InputError(f"{shown_as} must be from {least} to {most:,}, not {value}")
