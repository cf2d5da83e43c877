"""timm's Swin transformers. Their maps are a ConvNet's, but they are built for one size."""

from collections.abc import Callable

from torch import nn

from dnc_ext.models import resizing
from dnc_ext.models.backbone import is_instance
from dnc_ext.models.families.convnet import ConvNet


class TimmSwin(ConvNet):
    precedence = 1

    @staticmethod
    def fits(model: nn.Module) -> bool:
        return is_instance(model, "timm", "SwinTransformer", "SwinTransformerV2")

    def position_names(self) -> list[str]:
        return resizing.position_names(self.model)

    def take_size(self, size: int) -> Callable[[], None]:
        return resizing.resize(self.model, size)


FAMILY = TimmSwin
