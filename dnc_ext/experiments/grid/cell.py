"""What a grid asks of each kind of experiment."""

from abc import ABCMeta, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from dnc_ext.experiments.grid.store import CellFiles
from dnc_ext.experiments.grid.workbench import Workbench
from dnc_ext.settings import RESNET18
from dnc_ext.settings.record import Record, flag

MODEL = flag(RESNET18, "A model's name, or a weights file.")
# Stored cells' keys hold these even at their defaults. Any other setting joins a key only where it
# differs from its default, so a new one leaves every stored key as it is.
ALWAYS_IN_KEY = {"model", "unlabeled", "classifier", "episodes", "method", "l1", "seed", "recipe"}
ALWAYS_IN_KEY |= {"head", "shots", "queries"}


@dataclass(frozen=True, kw_only=True)
class Outcome:
    # For each measure, such as "1-shot", each episode's accuracy in percent.
    scores: dict[str, list[float]] = field(default_factory=dict)
    # Further columns of the tables. They must be the same on every run, so no timings.
    facts: dict[str, float | bool | str] = field(default_factory=dict)
    # Kept in the cell's file alone.
    details: dict[str, Any] = field(default_factory=dict)


class Cell(Record, metaclass=ABCMeta):
    """One experiment. Its settings are the grid file's keys, and their annotations are checked.

    In the tables, `dataset` (a folder in --data) makes the columns, `seed` is averaged over, and
    the rest make rows.
    """

    kind: ClassVar[str]
    headline: ClassVar[tuple[str, ...]]  # settings that name a row even if no other row differs
    conditional: ClassVar[tuple[str, ...]] = ()  # settings that are None where they do not apply

    def keyed(self) -> dict[str, Any]:
        """The settings that name the cell's files."""
        declared = self.settings()
        return {
            name: value
            for name, value in self.given().items()
            if name in ALWAYS_IN_KEY or value != declared[name].default
        }

    def essential(self) -> "Cell":
        """Without the settings that have no effect on it, so that equal work is one cell."""
        return self

    def baseline(self) -> "Cell | None":
        """The cell to compare with, episode by episode. It joins the grid."""
        return None

    def published(self, bench: Workbench) -> dict[str, float]:
        """The paper's figures for these settings, by the name of the measure or fact."""
        return {}

    @abstractmethod
    def check(self, bench: Workbench) -> dict[str, str]:
        """Refuses what it can without long work, and returns a digest of each input it reads."""

    @abstractmethod
    def run(self, bench: Workbench, files: CellFiles) -> Outcome:
        """Does the work, or goes on from `files.checkpoint`."""
