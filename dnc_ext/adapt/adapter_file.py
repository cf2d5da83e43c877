"""The adapter's part of an archive. docs/formats.md specifies it."""

from dataclasses import asdict, dataclass

from torch import Tensor

from dnc_ext import archive
from dnc_ext.files import StrPath
from dnc_ext.models import InputSpec, ReadOut

FORMAT = 3  # the first with a read-out


@dataclass(frozen=True)
class AdapterInfo:
    """What an adapter was made from, and the input that it expects."""

    model: str | None
    method: str | None  # None if `divide` was called alone
    preprocessing: InputSpec


@dataclass(frozen=True)
class LayerEntry:
    """A module that replaces one of the source model's."""

    kind: str
    l1: float | None = None  # if the coefficients are to be rebuilt from the source kernel
    rank: int | None = None  # of its update


@dataclass(frozen=True)
class Adapter:
    info: AdapterInfo
    fingerprint: dict[str, str]
    layers: dict[str, LayerEntry]
    trainable: list[str]
    tensors: dict[str, Tensor]  # by their names in the adapted model
    source_atoms: dict[str, Tensor]  # (m, kh·kw), by layer
    labeled: tuple[str, ...] = ()
    read_out: ReadOut | None = None

    def as_part(self) -> archive.Part:
        spec = self.info.preprocessing
        manifest = {
            "format": FORMAT if self.read_out else spec.manifest_format,
            **vars(self.info),
            "preprocessing": spec.as_json() | {"scale": spec.scale, "units": spec.units},
            "fingerprint": self.fingerprint,
            "layers": {name: asdict(layer) for name, layer in self.layers.items()},
            "trainable": self.trainable,
            **({"labeled": self.labeled} if self.labeled else {}),
        }
        sections = {"model": self.tensors, "source_atoms": self.source_atoms}
        sections["read_out"] = self.read_out.tensors() if self.read_out else {}
        tensors = {f"{s}/{name}": t for s, named in sections.items() for name, t in named.items()}
        return archive.Part("adapter", manifest, tensors)


def read_adapter(path: StrPath) -> Adapter:
    with archive.reading(path, "adapter", FORMAT) as part:
        manifest = part.manifest
        unnamed = {"scale": "image", "units": "stored"}  # as before an adapter named them
        spec = InputSpec.from_json(unnamed | manifest["preprocessing"])
        layers = {
            name: LayerEntry(str(e["kind"]), (l1 := e.get("l1")) and float(l1), e.get("rank"))
            for name, e in manifest["layers"].items()
        }
        read_out = part.section("read_out/")
        return Adapter(
            info=AdapterInfo(manifest["model"], manifest["method"], spec),
            fingerprint=dict(manifest["fingerprint"]),
            layers=layers,
            trainable=list(map(str, manifest["trainable"])),
            tensors=part.section("model/"),
            source_atoms=part.section("source_atoms/"),
            labeled=tuple(map(str, manifest.get("labeled", ()))),
            read_out=ReadOut.from_tensors(read_out) if read_out else None,
        )


def adapter_info(path: StrPath) -> AdapterInfo:
    """The name of an adapter's source model, its method and its input, without a model."""
    return read_adapter(path).info
