"""PixelClassifier, and its file. docs/formats.md specifies that."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from dnc_ext import archive
from dnc_ext.adapt.adapter import adapter_or_source
from dnc_ext.adapt.source_model import with_adapter
from dnc_ext.data.alike import Reference
from dnc_ext.devices import choose_device
from dnc_ext.files import StrPath
from dnc_ext.inference.linear_layer import LinearLayer
from dnc_ext.inference.maps.features import PixelFeatures
from dnc_ext.inference.maps.learning import HeldOut
from dnc_ext.inference.maps.legend import Legend
from dnc_ext.inference.maps.windows import WindowEncoder
from dnc_ext.models import InputSpec

KIND, FORMAT = "pixel_classifier", 1


@dataclass(frozen=True, eq=False)
class PixelClassifier:
    """All that `map_pixels` needs. `fit_pixels` makes one."""

    windows: WindowEncoder
    features: PixelFeatures
    layer: LinearLayer
    legend: Legend
    reference: Reference  # how the labeled scenes were read
    blank_edges: bool  # whether a scene's blank edge is no-data, and not a class
    held_out: HeldOut | None = None  # the file keeps neither of these two
    outside: int = 0  # the labels that lay outside the scenes, or on no-data

    @property
    def classes(self) -> list[str]:
        return self.layer.classes

    def save(self, path: StrPath) -> None:
        """Writes one file, atomically. It holds the adapter, and names the source model.

        Raises:
            DncError: The file cannot be written. Any earlier one is then as it was.

        Example:
            >>> classifier.save("cover.safetensors")
        """
        windows, spec = self.windows, self.reference.spec
        manifest = {
            "format": FORMAT,
            **vars(self.legend),
            "preprocessing": spec.as_json() | {"scale": spec.scale, "units": spec.units},
            "rgb": self.reference.rgb,
            "tile": windows.tile,
            "layers": windows.positions,
            "metres": windows.metres,
            "blank_edges": self.blank_edges,
        }
        tensors = {"weight": self.layer.weight, "bias": self.layer.bias, **vars(self.features)}
        tensors["levels"] = torch.from_numpy(self.reference.levels)
        own = archive.Part(KIND, manifest, {f"pixels/{name}": t for name, t in tensors.items()})
        adapter = replace(adapter_or_source(windows.encoder.model), read_out=None)
        archive.write(Path(path).expanduser(), adapter.as_part(), own)

    @classmethod
    def load(
        cls,
        path: StrPath,
        *,
        model: nn.Module | StrPath | None = None,
        weights: StrPath | None = None,
        device: str | torch.device = "cpu",
        precision: str = "float32",
    ) -> "PixelClassifier":
        """From a file of `dnc map --save`, or of `save`.

        Args:
            model, weights, device, precision: As for `Classifier.load`.

        Raises:
            InputError: The file is damaged or newer, or was made for other weights.

        Example:
            >>> classifier = PixelClassifier.load("cover.safetensors")
        """
        with archive.reading(path := Path(path).expanduser(), KIND, FORMAT) as part:
            manifest, own = part.manifest, part.section("pixels/")
            legend = Legend(*(list(manifest[key]) for key in ("classes", "values", "colors")))
            layer = LinearLayer(legend.classes, own["weight"], own["bias"])
            features = PixelFeatures(own["mean"], own["deviation"])
            if layer.weight.shape != (len(layer.classes), len(features.mean)):
                raise ValueError("the shapes of its tensors disagree")
            spec, tile = InputSpec.from_json(manifest["preprocessing"]), int(manifest["tile"])
            rgb, metres = (manifest[key] and tuple(manifest[key]) for key in ("rgb", "metres"))
            reference = Reference(spec, rgb, (tile, tile), own["levels"].numpy())
            positions, blank_edges = [*map(int, manifest["layers"])], bool(manifest["blank_edges"])
        adapted = with_adapter(path, model, weights)
        adapted.to(choose_device(str(device)))
        windows = WindowEncoder(adapted, spec, tile, positions, metres, precision)
        return cls(windows, features, layer, legend, reference, blank_edges)
