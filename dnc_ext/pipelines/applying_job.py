"""What `dnc predict`, `dnc embed` and `dnc export` are asked to do. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path

from dnc_ext.errors import InputError
from dnc_ext.pipelines.job import Job, check_ranges
from dnc_ext.pipelines.outputs import check_out


@dataclass(frozen=True, kw_only=True)
class ApplyingJob:
    images: Path | None = None
    out: Path | None = None
    support: Path | None = None
    labels: Path | None = None  # of the support
    adapter: Path | None = None
    model: str | None = None  # None is the adapter's, or else the default
    weights: Path | None = None
    size: int | None = None
    device: str = Job.device

    def check(self, suffix: str = "") -> None:
        check_ranges(self)
        if self.labels and not self.support:
            raise InputError("--labels needs --support, the folder of the images that it names")
        if self.out:
            check_out(self.out, suffix)
