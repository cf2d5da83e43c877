"""DINOv2 as the library transformers builds it. It adjusts its positions to any size by itself."""

from torch import Tensor, nn

from dnc_ext.models.backbone import is_instance
from dnc_ext.models.transformer import Transformer


class TransformersDinov2(Transformer):
    @staticmethod
    def fits(model: nn.Module) -> bool:
        return is_instance(model, "transformers", "Dinov2Model", "Dinov2WithRegistersModel")

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.model.encoder.layer)

    @property
    def final_norm(self) -> nn.Module:
        return self.model.layernorm

    @property
    def prefix_tokens(self) -> int:
        return 1 + getattr(self.model.config, "num_register_tokens", 0)

    @property
    def patch(self) -> int:
        return self.model.config.patch_size

    def width(self, layer: nn.Module) -> int:
        return self.model.config.hidden_size

    def tokens(self, x: Tensor) -> Tensor:
        return self.model(x).last_hidden_state


FAMILY = TransformersDinov2
