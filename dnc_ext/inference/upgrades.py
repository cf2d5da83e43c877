"""What would give a poor classifier better features: another preset, or a larger size."""

from torch import nn

from dnc_ext.inference.encoder import Encoder
from dnc_ext.layers import AtomLinear
from dnc_ext.models import info_of
from dnc_ext.settings.presets import DINOV2_BASE, PRESETS

LARGEST_SIZE = 448  # that is advised; the time grows with the square


def upgrades_for(encoder: Encoder, tile: tuple[int, int]) -> list[str]:
    """Sentences for a check's advice. `tile` is the width and height of the labeled images."""
    return [*_preset(encoder), *_size(encoder, min(tile))]


def _preset(encoder: Encoder) -> list[str]:
    origin, name = info_of(encoder.model).origin, encoder.architecture or ""
    if not (encoder.read_out or (origin and origin.method)):
        return [
            "The model is not adapted to these images: use dnc fit, or dnc adapt --preset balanced."
        ]
    if name.startswith(PRESETS["quick"].model):
        return ["Adapt with --preset balanced: its DINOv2 sees far more than ResNet-18 does."]
    if name.startswith(DINOV2_BASE) or _has_trained(encoder.model):
        return []
    return ["Adapt with --preset best, which trains the model too, or takes a larger one."]


def _has_trained(model: nn.Module) -> bool:
    """The atoms of a linear layer start as zeros and ones."""
    layers = (layer for layer in model.modules() if isinstance(layer, AtomLinear))
    return any(layer.atoms.count_nonzero() > layer.num_atoms for layer in layers)


def _size(encoder: Encoder, side: int) -> list[str]:
    size = encoder.spec.size
    larger = encoder.backbone.nearest_size(min(2 * size, LARGEST_SIZE))
    if side < 2 * size or larger <= size:
        return []
    return [
        f"The images are shrunk from {side:,} to {size} pixels: if small details tell the classes "
        f"apart, adapt with --size {larger}."
    ]
