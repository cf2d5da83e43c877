"""What `dnc meta-train` is asked to do. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dnc_ext.errors import InputError
from dnc_ext.pipelines.job import Job, check_ranges
from dnc_ext.pipelines.outputs import Outputs
from dnc_ext.pipelines.scoring_job import HEAD_EPISODES

FROZEN = "frozen"  # the method that trains the head alone


class Budget(NamedTuple):
    ways: int  # at more than one shot; one shot takes half as many again
    epochs: int
    stages: int


FROM_SCRATCH = {"conv4": Budget(20, 800, 2), "resnet12": Budget(10, 1200, 3)}
PRETRAINED = Budget(10, 20, 2)
PETS_WAYS = 10


@dataclass(frozen=True, kw_only=True)
class MetaJob:
    data: Path
    layout: str | None = None
    split: tuple[int, ...] | None = None
    split_seed: int = 0
    model: str | None = None  # None is the adapter's, or else Conv-4; with a method, ResNet-18
    weights: Path | None = None
    adapter: Path | None = None
    method: str | None = None
    head: str = "protonet+tdm"
    ways: int | None = None
    shots: int = 5
    queries: int = 15
    epochs: int | None = None
    learning_rate: float | None = None
    size: int | None = None
    episodes: int = HEAD_EPISODES[0]  # of the test; validation takes a tenth
    seed: int = 0
    device: str = Job.device

    def check(self) -> None:
        check_ranges(self)
        if self.adapter and self.method not in (None, FROZEN):
            raise InputError(
                f"--adapter brings its own method; only --method {FROZEN} can replace it"
            )
        if self.from_scratch and self.method:
            raise InputError(f"{self.model} trains whole and from scratch, so it takes no --method")

    @property
    def backbone(self) -> str | None:
        if self.model or self.adapter:
            return self.model
        return Job.model if self.method or self.weights else "conv4"

    @property
    def from_scratch(self) -> bool:
        return self.backbone in FROM_SCRATCH and not (self.weights or self.adapter)

    def budget(self, classes: int) -> Budget:
        """The published one, with no more ways than there are training `classes`."""
        ways, epochs, stages = FROM_SCRATCH[str(self.backbone)] if self.from_scratch else PRETRAINED
        ways = PETS_WAYS if self.layout == "pets" else ways
        ways = min(classes, ways * 3 // 2 if self.shots == 1 else ways)
        return Budget(
            ways if self.ways is None else self.ways,
            epochs if self.epochs is None else self.epochs,
            stages,
        )


class MetaFiles(NamedTuple):
    model: Path
    result: Path
    outputs: Outputs

    @classmethod
    def inside(cls, out: Path) -> "MetaFiles":
        """Refuses a folder with a finished run."""
        files = out / "model.safetensors", out / "result.json"
        return cls(*files, Outputs.claim(out / "checkpoint.safetensors", *files))
