"""timm's vision transformers: ViT, DeiT, DINOv2, CLIP, SigLIP, EVA and BEiT."""

from collections.abc import Callable

from torch import Tensor, nn

from dnc_ext.models import resizing
from dnc_ext.models.backbone import is_instance
from dnc_ext.models.transformer import Transformer


class TimmViT(Transformer):
    @staticmethod
    def fits(model: nn.Module) -> bool:
        return is_instance(model, "timm", "VisionTransformer", "Eva", "Beit")

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.model.blocks)

    @property
    def final_norm(self) -> nn.Module:
        return self.model.norm

    @property
    def prefix_tokens(self) -> int:
        return self.model.num_prefix_tokens

    @property
    def patch(self) -> int:
        embed = self.model.patch_embed
        return embed.img_size[0] // embed.grid_size[0]  # a convolutional stem counts too

    def width(self, layer: nn.Module) -> int:
        return self.model.embed_dim

    def tokens(self, x: Tensor) -> Tensor:
        return self.model.forward_features(x)

    def nearest_size(self, size: int) -> int:
        if resizing.can_resize(self.model):
            return super().nearest_size(size)
        return self.model.patch_embed.img_size[0]

    def position_names(self) -> list[str]:
        return resizing.position_names(self.model)

    def take_size(self, size: int) -> Callable[[], None]:
        return resizing.resize(self.model, size)


FAMILY = TimmViT
