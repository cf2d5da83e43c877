"""What `dnc pretrain` is asked to do."""

import math
from dataclasses import dataclass
from pathlib import Path

from dnc_ext.errors import InputError
from dnc_ext.pipelines.job import check_range, check_ranges
from dnc_ext.pipelines.outputs import Outputs, check_suffix


@dataclass(frozen=True, kw_only=True)
class PretrainJob:
    data: Path
    out: Path
    layout: str | None = None
    model: str = "resnet10"
    size: int | None = None
    epochs: int = 1000
    batch_size: int = 64
    learning_rate: float = 0.1
    min_crop: float = 0.08
    held_out: float = 0.0
    seed: int = 0
    device: str = "auto"

    @property
    def checkpoint_path(self) -> Path:
        return self.out.with_suffix(".checkpoint")

    def check(self) -> Outputs:
        """Refuses what can be known at once. Creates nothing."""
        check_ranges(self)
        check_range("steps", self.epochs, "--epochs")
        if not 0 < self.learning_rate < math.inf:
            raise InputError(f"--learning-rate must be positive, not {self.learning_rate}")
        if not 0 < self.min_crop <= 1:
            raise InputError(f"--min-crop must be above 0 and at most 1, not {self.min_crop}")
        if not 0 <= self.held_out < 1:
            raise InputError(f"--held-out must be a fraction below 1, not {self.held_out}")
        check_suffix(self.out, ".safetensors")
        return Outputs.claim(self.checkpoint_path, self.out)
