"""Named trade-offs between time and accuracy. A preset fills in what no flag has set."""

from typing import NamedTuple

from dnc_ext.settings import RESNET18

DINOV2, DINOV2_BASE = "vit_small_patch14_dinov2", "vit_base_patch14_dinov2"
DEFAULT_PRESET = "balanced"
LEAST_SIDE = 64  # at 32 pixels, a ConvNet's last maps are a single point
LARGEST_SIZE, PATCH = 224, 14
# What bounds the time on a CPU: the pixels of all the images, and of all the views that train.
READ_PIXELS, TRAINED_PIXELS = 1500 * 224**2, 75 * 48 * 224**2
DINOV2_STEPS, DINOV2_BATCH = 100, 24  # 240 steps gained nothing


def dinov2_size(side: int) -> int:
    """For images whose shorter side is `side`. A patch sees more of a small image if that is
    enlarged, but past twice its size nothing more is gained."""
    return min(2 * max(LEAST_SIDE, side), LARGEST_SIZE) // PATCH * PATCH


class Preset(NamedTuple):
    model: str
    sizes: tuple[int, int] | None = None  # the largest on a CPU and on a GPU; None for DINOv2's
    trains: bool = True
    # For images like a model's own, on which training adds nothing and a larger model does.
    near_model: str | None = None

    @property
    def models(self) -> tuple[str, ...]:
        return (self.model, self.near_model) if self.near_model else (self.model,)

    def size(self, side: int, on_gpu: bool) -> int:
        if self.sizes is None:
            return dinov2_size(side)
        return min(max(LEAST_SIDE, round(side / 32) * 32), self.sizes[on_gpu])

    def training(self, size: int, on_gpu: bool) -> dict[str, int]:
        """The settings that differ from the recipe's own."""
        if self.sizes is not None:
            return {}
        affordable = DINOV2_STEPS if on_gpu else 1 + TRAINED_PIXELS // (2 * DINOV2_BATCH * size**2)
        return {"steps": min(DINOV2_STEPS, affordable), "batch_size": DINOV2_BATCH}


PRESETS = {
    "quick": Preset(RESNET18, (64, 128)),
    "balanced": Preset(DINOV2, trains=False),
    "best": Preset(DINOV2, near_model=DINOV2_BASE),
}
