"""SceneSet: the images to map, which are one file or a folder's."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from dnc_ext.data.decode.band_options import MAX_BANDS, Reading
from dnc_ext.data.decode.raster import Raster, Request
from dnc_ext.data.listing.folder import FolderSource
from dnc_ext.data.listing.source import Source
from dnc_ext.data.scenes.canvas import Canvas
from dnc_ext.data.scenes.picture import Picture, is_picture
from dnc_ext.data.scenes.scene import Scene, open_scene
from dnc_ext.errors import InputError, warn
from dnc_ext.files import StrPath


class SceneSet(Source):
    """Use it in a `with` block. It keeps one file open at a time: the last that was asked for."""

    max_threads = 1

    def __init__(self, path: StrPath, reading: Reading) -> None:
        path = Path(path).expanduser()
        if not path.exists():
            raise InputError(f"there is no image file or folder at {path}")
        self.is_folder, self.reading = path.is_dir(), reading
        self.root = path if self.is_folder else path.parent
        self.names = FolderSource(path).names if self.is_folder else [path.name]
        self.blank_edges = False  # whether a scene's blank edge is taken for no-data
        self._stack = ExitStack()
        self._open: tuple[Path, Canvas] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._open = None
        self._stack.__exit__(*error)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Canvas:
        if not self._open or self._open[0] != self.path(index) or self._is_stale():
            self.__exit__(None, None, None)
            canvas = self._stack.enter_context(open_canvas(self.path(index), self.reading))
            self._open = self.path(index), canvas
        canvas = self._open[1]
        if isinstance(canvas, Scene):
            canvas.edge = canvas.blank_edge if self.blank_edges else None
        return canvas

    def _is_stale(self) -> bool:
        """A picture is decoded for one reading."""
        canvas = self._open and self._open[1]
        return isinstance(canvas, Picture) and canvas.reading != self.reading

    def path(self, index: int) -> Path:
        return self.root / self.names[index]

    def raster(self, index: int, request: Request) -> Raster:
        return self[index].raster(0, request)

    def leave_out(self, files: Sequence[Path]) -> None:
        """Such as masks that lie among the images."""
        others = {file.absolute() for file in files}
        self.names = [name for name in self.names if (self.root / name).absolute() not in others]
        if not self.names:
            raise InputError(f"the labels are all that there is to map in {self.root}")


@contextmanager
def open_canvas(path: Path, reading: Reading) -> Iterator[Canvas]:
    if is_picture(path):
        yield Picture(path, reading)
    else:
        with open_scene(path) as scene:
            yield scene


def with_all_bands(reading: Reading, canvas: Canvas, rgb: tuple[int, ...] | None) -> Reading:
    """Unless the user named the bands. `rgb` are those that the model was adapted on."""
    if reading.bands != reading.rgb or canvas.bands <= 3:
        return reading
    if canvas.bands > MAX_BANDS:
        raise InputError(
            f"{canvas.path(0)} has {canvas.bands} bands, past the limit of {MAX_BANDS}; "
            "choose some with --bands"
        )
    rgb = reading.rgb or rgb or canvas.rgb
    if not rgb and canvas.bands > 4:
        warn("taking bands 1, 2 and 3 for red, green and blue; --rgb names others")
    return replace(reading, bands=tuple(range(1, canvas.bands + 1)), rgb=rgb)
