"""Overlapping windows on an image, and a model's inner maps of each."""

import hashlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.data.scenes.canvas import Axis, Canvas
from dnc_ext.errors import InputError
from dnc_ext.inference.encoder import Encoder
from dnc_ext.inference.feature_rows import require_finite
from dnc_ext.models import InputSpec, input_spec_of
from dnc_ext.models.calling import dtype_of
from dnc_ext.models.maps import require_maps

OVERLAP = 1 / 7  # of a window's side
SAME_GROUND, MOST_RESAMPLING = 0.1, 8  # pixels that differ by less in size are taken as they are
KEPT_BYTES = 2**27  # of maps, so that the windows which the fit saw do not run again

Metres = tuple[float, float]  # a pixel's width and height on the ground


class Window(NamedTuple):
    levels: Tensor  # (bands, tile, tile), from 0 to 1
    known: Tensor  # (H, W), on the image's own pixels: false for no-data
    maps: list[Tensor]  # each (c, h, w) in float16

    def known_on(self, height: int, width: int) -> Tensor:
        """`known` on another grid."""
        known = self.known[None, None].byte()
        return F.interpolate(known, (height, width), mode="nearest-exact")[0, 0].bool()


class WindowEncoder:
    """Shows the model windows of `tile` pixels a side, enlarged to the size of `spec`.

    Args:
        spec: With all the bands that count. An RGB model gets the visible ones.
        positions: The `Backbone.layers` to read. With none, it reads the last maps.
        metres: The pixels to which those of a georeferenced image are resampled.
    """

    def __init__(
        self,
        model: nn.Module,
        spec: InputSpec,
        tile: int,
        positions: list[int],
        metres: Metres | None,
        precision: str = "float32",
    ) -> None:
        self.encoder = Encoder(model, spec, precision, read_out=False)
        takes_all = input_spec_of(model).channels == spec.channels
        self._shown = slice(None) if takes_all else list(spec.visible or ())
        self.spec, self.tile, self.positions, self.metres = spec, tile, positions, metres
        self.room, self._kept = KEPT_BYTES, dict[bytes, list[Tensor]]()

    def axes(self, canvas: Canvas) -> tuple[Axis, Axis]:
        """Down and across. Each window covers as much ground as on the labeled scene."""
        scales = np.ones(2)
        if self.metres and (own := canvas.pixel_metres()) is not None:
            scales = self.metres / own
            if np.abs(np.log(scales)).max() > np.log(MOST_RESAMPLING):
                raise InputError(
                    f"the pixels of {canvas.path(0)} are {own[0]:.3g} m wide, and those that were "
                    f"labeled {self.metres[0]:.3g} m; label a scene of its own resolution"
                )
            scales[np.abs(scales - 1) < SAME_GROUND] = 1
        width, height = np.rint(self.tile * scales).astype(int).tolist()
        down = Axis.spread(canvas.height, height, round(OVERLAP * height))
        return down, Axis.spread(canvas.width, width, round(OVERLAP * width))

    def read(self, canvas: Canvas, spec: InputSpec, rows: slice, columns: slice) -> Window | None:
        """None if it has no data. `spec` is how this canvas is read. Call it inside the encoder's
        `running`."""
        if not (found := canvas.window(rows, columns, replace(spec, size=self.tile))):
            return None
        pixels, known = map(torch.tensor, found)
        key = hashlib.blake2b(pixels.numpy().data).digest()
        if (maps := self._kept.get(key)) is None:
            maps = self._maps(spec.normalize(pixels[None])[:, self._shown])
            if (size := sum(each.nbytes for each in maps)) <= self.room:
                self._kept[key], self.room = maps, self.room - size
        levels = pixels.permute(2, 0, 1).contiguous() / torch.iinfo(pixels.dtype).max
        return Window(levels, known, maps)

    @torch.no_grad()
    def _maps(self, x: Tensor) -> list[Tensor]:
        encoder, backbone = self.encoder, self.encoder.backbone
        x = F.interpolate(x.to(encoder.device), self.spec.size, mode="bicubic")
        x = x.to(dtype_of(encoder.model), memory_format=torch.channels_last)

        def kept(maps: Tensor) -> Tensor:
            limit = torch.finfo(torch.float16).max
            return require_finite(maps[0]).float().clamp(-limit, limit).half().cpu()

        if not self.positions:
            return [kept(require_maps(backbone.maps(x)))]
        _, maps = backbone.watch(encoder.network, x, self.positions, backbone.as_map)
        return [*map(kept, maps)]
