"""Named trade-offs between time and accuracy. A preset fills in what no flag has set."""

from typing import NamedTuple

from dnc_ext.settings import DEFAULT_MODEL, MOST_IMAGES

LEAST_SIZE, SIZE_STEP = 64, 32  # at 32 pixels, a ConvNet's last maps are a single point
LARGEST_TEACHER_SIZE, PATCH = 224, 14


class Preset(NamedTuple):
    model: str
    cpu_size: int  # the largest. Small images are not enlarged past `least_size`
    gpu_size: int
    max_images: int | None = None
    teacher: str | None = None
    least_size: int = LEAST_SIZE

    def size(self, side: int, on_gpu: bool) -> int:
        """For images whose shorter side is `side`."""
        nearest = max(self.least_size, round(side / SIZE_STEP) * SIZE_STEP)
        return min(nearest, self.gpu_size if on_gpu else self.cpu_size)

    def teacher_size(self, side: int) -> int:
        """The teacher looks only once, so it can look closely."""
        return min(2 * max(LEAST_SIZE, side), LARGEST_TEACHER_SIZE) // PATCH * PATCH


PRESETS = {
    "quick": Preset(DEFAULT_MODEL, 64, 128),
    "balanced": Preset(DEFAULT_MODEL, 128, 224, MOST_IMAGES // 2),
    "best": Preset(
        "convnext_tiny.fb_in22k", 128, 224, MOST_IMAGES, "vit_small_patch14_dinov2", least_size=128
    ),
}
