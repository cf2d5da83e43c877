"""What `dnc benchmark` is asked to do, and the grids that ship with it. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path

from dnc_ext.errors import InputError, first_line

SHIPPED = {path.stem: path for path in sorted(Path(__file__).parent.glob("shipped/*.toml"))}


@dataclass(frozen=True)
class GridJob:
    name: str  # of the tables' files
    text: str
    data: Path
    out: Path
    datasets: tuple[str, ...] = ()  # if any, only their cells
    device: str = "auto"
    algorithm: str = "auto"
    check_only: bool = False


def grid_text(name: str) -> str:
    path = Path(name) if Path(name).is_file() else SHIPPED.get(name)
    if path is None:
        raise InputError(f"there is no grid file {name}; these are built in: {', '.join(SHIPPED)}")
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {name} as UTF-8 text: {first_line(error)}") from error
