"""What `divide` and `prepare` did to a model."""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class LayerReport:
    """One layer: how well it was divided, or else why it was skipped."""

    name: str
    shape: tuple[int, ...]  # of its weight K
    num_atoms: int | None = None
    error: float | None = None  # ‖K − AD‖ / ‖K‖
    sparsity: float | None = None  # the share of A that is zero
    skipped: str | None = None


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table. `layers` has every convolution and each linear layer that `divide`
    considered, unless the method divides none.
    """

    layers: tuple[LayerReport, ...]
    trainable: int  # values that require a gradient
    total: int
    updated: tuple[str, ...] = ()  # the layers that have a low-rank update

    @classmethod
    def of(
        cls, model: nn.Module, layers: tuple[LayerReport, ...], updated: tuple[str, ...] = ()
    ) -> "Report":
        trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
        return cls(layers, trainable, sum(p.numel() for p in model.parameters()), updated)

    @property
    def divided(self) -> tuple[LayerReport, ...]:
        return tuple(layer for layer in self.layers if not layer.skipped)

    def __repr__(self) -> str:
        summary = f"{self.trainable:,} of {self.total:,} values train"
        if self.updated:
            summary = f"{len(self.updated)} layers have a low-rank update; {summary}"
        if not self.layers:
            return summary
        rows = [("layer", "kernel", "atoms    error  sparsity"), *map(_cells, self.layers)]
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"{name:{first}}  {shape:{second}}  {result}" for name, shape, result in rows]
        kind = "convolutions" if all(len(layer.shape) == 4 for layer in self.layers) else "layers"
        lines.append(f"{len(self.divided)} of {len(self.layers)} {kind} divided; {summary}")
        return "\n".join(lines)


def _cells(layer: LayerReport) -> tuple[str, str, str]:
    shape = "×".join(map(str, layer.shape))
    if layer.skipped:
        return layer.name, shape, f"skipped: {layer.skipped}"
    return layer.name, shape, f"{layer.num_atoms:5}  {layer.error:.1e}  {layer.sparsity:8.1%}"
