"""Named trade-offs between time and accuracy. A preset fills in what no flag has set."""

from typing import NamedTuple

from dnc_ext.settings import RESNET18

DINOV2 = "vit_small_patch14_dinov2"
DEFAULT_PRESET = "balanced"
LEAST_SIDE = 64  # at 32 pixels, a ConvNet's last maps are a single point
LARGEST_SIZE, PATCH = 224, 14


def dinov2_size(side: int) -> int:
    """For images whose shorter side is `side`. A patch sees more of a small image if that is
    enlarged, but past twice its size nothing more is gained."""
    return min(2 * max(LEAST_SIDE, side), LARGEST_SIZE) // PATCH * PATCH


class Preset(NamedTuple):
    model: str
    sizes: tuple[int, int] | None = None  # the largest on a CPU and on a GPU; None for DINOv2's
    trains: bool = True
    teacher: str | None = None
    least_size: int = LEAST_SIDE
    cpu_pixels: int | None = None  # in all the images that it takes, which bounds the time

    def size(self, side: int, on_gpu: bool) -> int:
        if self.sizes is None:
            return dinov2_size(side)
        return min(max(self.least_size, round(side / 32) * 32), self.sizes[on_gpu])


PRESETS = {
    "quick": Preset(RESNET18, (64, 128)),
    "balanced": Preset(DINOV2, trains=False, cpu_pixels=1500 * LARGEST_SIZE**2),
    "best": Preset("convnext_tiny.fb_in22k", (128, 224), teacher=DINOV2, least_size=128),
}
