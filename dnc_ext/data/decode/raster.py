"""What every reader is asked for, and what it gives."""

import importlib
import math
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import ModuleType

import numpy as np
from PIL import Image

from dnc_ext.errors import InputError
from dnc_ext.models.input_spec import Frames, InputSpec, Range, Units

MAX_PIXELS = 80_000_000
MAX_SAMPLE_BYTES = 2**30
SHARES = 64
# Any number of threads then need no more memory than one image of the largest size does.
_SHARES, _QUEUE = threading.Semaphore(SHARES), threading.Lock()


@dataclass
class Raster:
    """An image's values as its file has them."""

    samples: np.ndarray | Image.Image  # (H, W, bands), or a picture of 8 bits
    alpha: np.ndarray | None = None  # (H, W)
    premultiplied: bool = False
    inverted: bool = False  # the least value is white
    windowed: bool = False  # its file says what is black and white, and those are now 0 and 1
    nodata: float | None = None
    orientation: int = 1  # EXIF's
    frames: int = 1  # in the file
    georeferenced: bool = False
    size: tuple[int, int] = (0, 0)  # width and height in the file; a JPEG may be read smaller
    scales: Sequence[float] = ()  # for each band: a value means value · scale + offset
    offsets: Sequence[float] = ()
    medical: bool = False  # DICOM's grey values, to which no window has been applied
    window: Range | None = None  # the one that their file suggests

    def __post_init__(self) -> None:
        if not all(self.size):
            samples = self.samples
            self.size = samples.size if isinstance(samples, Image.Image) else samples.shape[1::-1]

    @property
    def deep(self) -> bool:
        return isinstance(self.samples, np.ndarray) and self.samples.dtype != np.uint8

    @property
    def scaled(self) -> bool:
        return any(scale != 1 for scale in self.scales) or any(self.offsets)


@dataclass
class Request:
    """Holds, within `with request.held`, the memory that reading one image has claimed."""

    least: int = MAX_PIXELS  # a JPEG may be read at a reduced scale that suits this size
    as_bands: bool = False  # whether alpha is one more band, and not transparency
    raw: bool = False  # whether a range is given, which overrides a DICOM file's own window
    deep_only: bool = False  # whether to give None for 8 bits, from the header alone
    held: ExitStack = field(default_factory=ExitStack)
    frames: Frames | None = None
    slices_as_bands: bool = False  # whether bands are expected, which a grey stack may then hold
    units: Units = "physical"
    stretched: bool = False  # whether each image gets a range of its own

    @classmethod
    def of(cls, spec: InputSpec, least: int = MAX_PIXELS, deep_only: bool = False) -> "Request":
        return cls(
            least,
            as_bands=bool(spec.bands),
            raw=spec.scale == "given",
            deep_only=deep_only,
            frames=spec.frames,
            slices_as_bands=bool(spec.bands) or spec.channels > 3,
            units=spec.units,
            stretched=spec.scale == "image",
        )

    @property
    def physical(self) -> bool:
        """Whether values must mean the same in every file, since they will share a range."""
        return self.units == "physical" and not self.stretched

    def claim(self, pixels: int, sample_bytes: int = 0) -> None:
        """Waits until an image of this size may be decoded. Call it once, before decoding."""
        if sample_bytes > MAX_SAMPLE_BYTES:
            raise InputError(
                f"its samples take {sample_bytes / 2**30:.1f} GiB, past the limit of "
                f"{MAX_SAMPLE_BYTES // 2**30} GiB; dnc map reads larger scenes"
            )
        share = max(pixels / MAX_PIXELS, sample_bytes / MAX_SAMPLE_BYTES)
        with _QUEUE:  # one waits at a time, or small images would starve a large one
            for _ in range(math.ceil(SHARES * share)):
                self.held.enter_context(_SHARES)


def require_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(
            f"it has {width}×{height} pixels, past the limit of {MAX_PIXELS // 10**6} million; "
            "dnc map reads larger scenes"
        )


def from_extra(module: str, extra: str, what: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{what} needs an extra; run: pip install 'dnc_ext[{extra}]'") from error
