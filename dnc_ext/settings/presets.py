"""Named trade-offs between time and accuracy. A preset fills in what no flag has set."""

from typing import Any, NamedTuple

from dnc_ext.settings import DEFAULT_MODEL, MOST_IMAGES

LEAST_SIZE, SIZE_STEP = 64, 32  # at 32 pixels, a ConvNet's last maps are a single point
LARGEST_TEACHER_SIZE = 224


class Preset(NamedTuple):
    model: str
    cpu_size: int  # the largest. Small images are not enlarged past LEAST_SIZE
    gpu_size: int
    max_images: int | None = None
    teacher: str | None = None

    def size(self, side: int, on_gpu: bool) -> int:
        """For images whose shorter side is `side`."""
        nearest = max(LEAST_SIZE, round(side / SIZE_STEP) * SIZE_STEP)
        return min(nearest, self.gpu_size if on_gpu else self.cpu_size)

    def advice(self, size: int, teacher: str | None) -> dict[str, Any]:
        """The settings that only `neighbors` takes. `teacher` is the user's choice."""
        if teacher or not self.teacher:
            return {"max_images": self.max_images}
        teacher_size = min(2 * size, LARGEST_TEACHER_SIZE)
        return {
            "max_images": self.max_images,
            "teacher": self.teacher,
            "teacher_size": teacher_size,
        }


PRESETS = {
    "quick": Preset(DEFAULT_MODEL, 64, 128),
    "balanced": Preset(DEFAULT_MODEL, 128, 224, MOST_IMAGES // 2),
    "best": Preset("convnext_tiny.fb_in22k", 128, 224, MOST_IMAGES, "vit_small_patch14_dinov2"),
}
