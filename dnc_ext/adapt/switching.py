"""Several adapters on one source model, of which one is in use at a time."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic

import torch
from torch import Tensor, nn

from dnc_ext import models
from dnc_ext.adapt.adapter import named_tensors, rebuild_layers
from dnc_ext.adapt.adapter_file import read_adapter
from dnc_ext.adapt.fingerprint import source_fingerprint
from dnc_ext.adapt.surgery import Model, replace_modules
from dnc_ext.errors import InputError
from dnc_ext.files import StrPath
from dnc_ext.models import InputSpec, ReadOut
from dnc_ext.models.backbone import nothing_to_undo
from dnc_ext.models.info import ClosedForm, Origin, note, origin_of, unwrapped

Layout = tuple[tuple[str, torch.Size], ...]
Slots = dict[str, tuple[nn.Module, str]]  # each tensor's owner and attribute, by its name


@dataclass(frozen=True)
class _Variant:
    """How the model is with one adapter, or with none."""

    input_spec: InputSpec
    trainable: frozenset[str]
    read_out: ReadOut | None
    origin: Origin | None = None
    layers: dict[str, nn.Module] = field(default_factory=dict)  # in place of the source's
    # One block for each dtype: a hundred small tensors would take half as much memory again.
    blocks: list[tuple[Layout, Tensor]] = field(default_factory=list)

    def tensors(self, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        for layout, block in self.blocks:
            parts = block.to(device).split([shape.numel() for _, shape in layout])
            for (name, shape), part in zip(layout, parts, strict=True):
                yield name, part.view(shape)


class Adapters(Generic[Model]):
    """Holds adapters for the source model `model`, and switches it between them in place.

    The adapters share the source weights and one set of coefficients, so each takes about as much
    memory as its file. The model starts as the source, and an error leaves it as it was.

    Args:
        paths: Each adapter's file, by a name of your choice.
        algorithm: As for `divide`.

    Raises:
        InputError: As `load_adapter` does, or if the adapters' coefficients differ.

    Example:
        >>> adapters = Adapters(model, {"fields": "a.safetensors", "leaves": "b.safetensors"})
        >>> embed(adapters.use("leaves"), images)
    """

    def __init__(
        self, model: Model, paths: Mapping[str, StrPath], *, algorithm: str = "auto"
    ) -> None:
        if not isinstance(paths, Mapping) or not all(isinstance(name, str) for name in paths):
            raise InputError('give the adapters by name, as in {"fields": "eurosat.safetensors"}')
        self._given, self._model = model, unwrapped(model)
        loader = _Loader(self._model, algorithm)
        adapted = {name: loader.load(path) for name, path in paths.items()}
        state = named_tensors(self._model)
        trainable = frozenset(name for name, tensor in state.items() if tensor.requires_grad)
        source = _Variant(models.input_spec_of(model), trainable, models.read_out_of(model))
        self._variants: dict[str | None, _Variant] = {None: source} | adapted
        self._source_layers = {
            name: self._model.get_submodule(name)
            for each in adapted.values()
            for name in each.layers
        }
        self._source_slots = _slots(self._model)
        self._layer_slots = {
            layer: _slots(layer, name)
            for each in adapted.values()
            for name, layer in each.layers.items()
        }
        self._active: str | None = None
        self._displaced: dict[str, Tensor] = {}  # the source's values under the active adapter's
        self._undo_size: Callable[[], None] = nothing_to_undo

    @property
    def active(self) -> str | None:
        """The name of the adapter in use, or None for the source model."""
        return self._active

    @property
    def preprocessing(self) -> InputSpec:
        """The `size`, `mean` and `std` of the input that the model now expects."""
        return models.input_spec_of(self._model)

    def use(self, name: str | None) -> Model:
        """Makes the model what `load_adapter` would for `name`, or with None the source.

        The model keeps its device, dtype and mode. What the outgoing adapter has learned since it
        came into use is dropped: `save_adapter` keeps it.

        Returns:
            The model.

        Raises:
            InputError: The name is unknown, or the model was merged or prepared meanwhile.

        Example:
            >>> embed(adapters.use(None), images)
        """
        if name not in self._variants:
            known = ", ".join(map(repr, self._variants))
            raise InputError(f"there is no adapter {name!r}; choose from {known}")
        model, new = self._model, self._variants[name]
        replacements = self._replacements(new)
        with torch.inference_mode():  # unlike no_grad, it may write to tensors made in that mode
            state = self._state()
            for key, value in self._displaced.items():
                state[key].copy_(value)
            replace_modules(model, replacements)
        self._active, self._displaced = name, {}
        self._undo_size()
        size = None if name is None else new.input_spec.size
        self._undo_size = models.backbone_of(model).take_size(size) if size else nothing_to_undo
        with torch.inference_mode():
            state = self._state()
            for key, value in new.tensors(models.device_of(model)):
                if key in self._source_slots:
                    self._displaced[key] = state[key].clone()
                state[key].copy_(value)
            for key, tensor in state.items():
                tensor.requires_grad_(key in new.trainable)
        note(model, origin=new.origin, input_spec=new.input_spec, read_out=new.read_out)
        return self._given

    def _state(self) -> dict[str, Tensor]:
        """`named_tensors` without its walks. Looked up anew, since `.to()` replaces buffers."""
        slots = dict(self._source_slots)
        for layer in self._variants[self._active].layers.values():
            slots |= self._layer_slots[layer]
        return {name: getattr(*slot) for name, slot in slots.items()}

    def _replacements(self, new: _Variant) -> dict[nn.Module, nn.Module]:
        """The layers to swap. One that is out of use has missed any `.to()` and `.eval()`."""
        old, modules = self._variants[self._active], dict(self._model.named_modules())
        layers = {
            name: (old.layers.get(name, source), new.layers.get(name, source))
            for name, source in self._source_layers.items()
        }
        in_place = all(modules.get(name) is leaving for name, (leaving, _) in layers.items())
        if not in_place or origin_of(self._model) is not old.origin:
            raise InputError(
                "the model was merged, prepared or rebuilt since its adapters were loaded, so it "
                "can no longer switch; do that to a copy.deepcopy of it"
            )
        replacements = {}
        for leaving, coming in layers.values():
            if leaving is not coming:
                like = next(leaving.parameters())
                replacements[leaving] = coming.to(like.device, like.dtype).train(leaving.training)
        return replacements


def _slots(module: nn.Module, prefix: str = "") -> Slots:
    owners = {
        tensor: (owner, attribute)
        for owner in module.modules()
        for members in (owner.named_parameters, owner.named_buffers)
        for attribute, tensor in members(recurse=False)
    }
    return {name: owners[tensor] for name, tensor in named_tensors(module, prefix).items()}


class _Loader:
    """Reads adapters, and keeps one copy of whatever several of them have alike."""

    def __init__(self, model: nn.Module, algorithm: str) -> None:
        self.model, self.algorithm = model, algorithm
        self.fingerprint = source_fingerprint(model)
        self.coefficients: dict[str, tuple[StrPath, ClosedForm, Tensor]] = {}  # by layer
        self.shared: dict[Hashable, Any] = {}

    def load(self, path: StrPath) -> _Variant:
        adapter = read_adapter(path)
        origin = Origin(adapter.info.method, self.fingerprint)
        with models.backbone_of(self.model).at_size(adapter.info.preprocessing.size):
            layers, state = rebuild_layers(self.model, adapter, origin, path, self.algorithm)
        for name, entry in adapter.layers.items():
            if form := origin.layers.get(name):
                own = state[f"{name}.coefficients"]
                first, first_form, kept = self.coefficients.setdefault(name, (path, form, own))
                if form.digest != first_form.digest:
                    raise InputError(
                        f"{path} and {first} cannot share a model: their coefficients differ in "
                        f"'{name}'; adapt both with the same l1 and seed, or load each onto a "
                        "model of its own"
                    )
                getattr(layers[name], "base", layers[name]).coefficients = kept
                origin.layers[name] = first_form
            shapes = tuple(weight.shape for weight in layers[name].parameters())
            alike = name, entry.kind, entry.rank, shapes, form is None
            layers[name] = self.shared.setdefault(alike, layers[name])
        trainable = frozenset(adapter.trainable)
        return _Variant(
            adapter.info.preprocessing,
            self.shared.setdefault(trainable, trainable),
            adapter.read_out,
            origin,
            layers,
            list(self._blocks(adapter.tensors)),
        )

    def _blocks(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[Layout, Tensor]]:
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors.values()):
            layout = tuple((name, x.shape) for name, x in tensors.items() if x.dtype == dtype)
            block = torch.cat([tensors[name].flatten() for name, _ in layout])
            yield self.shared.setdefault(layout, layout), block
