"""Saving what adaptation changed in a model, and restoring it onto the source model."""

from itertools import chain

import torch
from torch import Tensor, nn

from dnc_ext import archive, models
from dnc_ext.adapt.adapter_file import Adapter, AdapterInfo, LayerEntry, read_adapter
from dnc_ext.adapt.bands import widened
from dnc_ext.adapt.dictionary import orthonormal_codes
from dnc_ext.adapt.division import kernel_rows
from dnc_ext.adapt.fingerprint import digest, source_fingerprint
from dnc_ext.adapt.surgery import Model, is_in_head, replace_modules
from dnc_ext.errors import InputError, first_line
from dnc_ext.files import StrPath
from dnc_ext.layers import AtomConv2d, AtomLinear, UpdatedLayer
from dnc_ext.layers.low_rank import UPDATES
from dnc_ext.models.info import ClosedForm, Origin, note, origin_of, stored_name_of, unwrapped

MAX_HEAD_VALUES = 2**18  # a frozen head of ImageNet's size is the source's own


def save_adapter(model: nn.Module, path: StrPath) -> None:
    """Writes all that differs from the source model to one safetensors file, atomically.

    That is every buffer, every parameter that trains or has changed since `prepare` or `divide`,
    a small linear head, and any read-out. Coefficients are left out if the source gives them.

    Raises:
        InputError: The model is not prepared, is already merged, or holds NaN.
        DncError: The file cannot be written. Any earlier one is then as it was.

    Example:
        >>> save_adapter(model, "tiles.safetensors")
    """
    with models.backbone_of(model).at_size(models.input_spec_of(model).size):  # as it is loaded
        archive.write(path, adapter_of(model).as_part())


def adapter_or_source(model: nn.Module) -> Adapter:
    """Of a model that was never prepared, an adapter that changes no weight, but names them."""
    if origin_of(model := unwrapped(model)):
        return adapter_of(model)
    info = AdapterInfo(stored_name_of(model), None, models.input_spec_of(model))
    state = named_tensors(model).items()
    buffers = {name: tensor for name, tensor in state if not isinstance(tensor, nn.Parameter)}
    read_out = models.read_out_of(model)
    return Adapter(info, source_fingerprint(model), {}, [], buffers, {}, read_out=read_out)


def adapter_of(model: nn.Module) -> Adapter:
    origin = _origin_to_save(model := unwrapped(model))
    state = named_tensors(model)
    parameters = {name: value for name, value in state.items() if isinstance(value, nn.Parameter)}
    # Parts may have been merged or removed since `prepare`; loading asks only for the others.
    divided = [name for name in origin.layers if f"{name}.coefficients" in parameters]
    needed = parameters.keys() | {f"{name}.weight" for name in divided}
    closed_forms = {
        name: form
        for name in divided
        if (form := origin.layers[name])
        and _unchanged(parameters[f"{name}.coefficients"], form.digest)
    }
    rebuilt = {f"{name}.coefficients" for name in closed_forms}
    head = _head(model)
    whole = head if sum(tensor.numel() for tensor in head.values()) <= MAX_HEAD_VALUES else {}
    tensors = {
        name: tensor
        for name, tensor in state.items()
        if name in whole
        or not (name in rebuilt or _unchanged(tensor, origin.fingerprint.get(name)))
    }
    for name, tensor in tensors.items():
        if tensor.isnan().any():
            raise InputError(f"'{name}' holds NaN, so the adapter was not saved")
    layers = {
        name: LayerEntry(
            "blocks" if isinstance(model.get_submodule(name), AtomLinear) else "atoms",
            closed_forms[name].l1 if name in closed_forms else None,
        )
        for name in divided
    }
    if origin.stem:
        layers[origin.stem] = LayerEntry("bands")
    for name, module in model.named_modules():
        if isinstance(module, UpdatedLayer):
            kind, rank = module.update.kind, module.update.rank
            layers[name] = (
                LayerEntry(f"atoms+{kind}", layers[name].l1, rank)
                if name in layers
                else LayerEntry(kind, rank=rank)
            )
    return Adapter(
        AdapterInfo(stored_name_of(model), origin.method, models.input_spec_of(model)),
        fingerprint={name: value for name, value in origin.fingerprint.items() if name in needed},
        layers=layers,
        trainable=[name for name, parameter in parameters.items() if parameter.requires_grad],
        tensors=tensors,
        source_atoms={n: form.atoms for n, form in closed_forms.items() if form.atoms is not None},
        labeled=origin.labeled,
        read_out=models.read_out_of(model),
    )


def load_adapter(model: Model, path: StrPath, *, algorithm: str = "auto") -> Model:
    """Makes the source model `model` into the one that was saved, in place.

    The same parameters train as did then, and the model expects the same input.

    Args:
        algorithm: As for `divide`.

    Returns:
        `model`.

    Raises:
        InputError: The file is damaged, newer, or for other weights. The model is then as it was.

    Example:
        >>> model = load_adapter(load_backbone("resnet18.a1_in1k"), "tiles.safetensors")
    """
    adapter, source = read_adapter(path), unwrapped(model)
    origin = Origin(adapter.info.method, source_fingerprint(source))
    undo = models.backbone_of(source).take_size(adapter.info.preprocessing.size)
    try:
        layers, state = rebuild_layers(source, adapter, origin, path, algorithm)
    except BaseException:
        undo()
        raise

    # Nothing can fail from here on.
    with torch.no_grad():
        for name, tensor in adapter.tensors.items():
            state[name].copy_(tensor)
    replace_modules(source, {source.get_submodule(name): layer for name, layer in layers.items()})
    trainable = {state[name] for name in adapter.trainable}
    for parameter in source.parameters():
        parameter.requires_grad_(parameter in trainable)
    note(source, origin=origin, input_spec=adapter.info.preprocessing, read_out=adapter.read_out)
    return model


def rebuild_layers(
    model: nn.Module, adapter: Adapter, origin: Origin, path: StrPath, algorithm: str
) -> tuple[dict[str, nn.Module], dict[str, Tensor]]:
    """The adapter's layers by name, and the tensors that the model would have with them.

    Checks that the adapter fits, and fills in `origin`. The model does not change, and must take
    the adapter's size already.
    """
    _check_source(model, adapter, origin.fingerprint, path)

    modules, origin.labeled = dict(model.named_modules()), adapter.labeled
    layers: dict[str, nn.Module] = {}
    state = named_tensors(model)
    for name, entry in adapter.layers.items():
        kinds = entry.kind.split("+")
        if not set(kinds) <= {"atoms", "blocks", "bands", *UPDATES}:
            raise InputError(f"{path} has layers of a newer kind, {entry.kind!r}; upgrade dnc_ext")
        try:
            layer = modules[name]
            for kind in kinds:
                if kind == "atoms":
                    layer, origin.layers[name] = _build_atom_layer(name, layer, adapter, algorithm)
                elif kind == "blocks":
                    layer, origin.layers[name] = _build_linear_layer(name, layer, adapter)
                elif kind == "bands":
                    layer, origin.stem = widened(layer, adapter.info.preprocessing), name
                else:
                    layer = _build_updated_layer(name, layer, kind, entry.rank)
        except KeyError as error:
            raise InputError(f"{path} is damaged: {error} is missing") from None
        except RuntimeError as error:  # tensors whose shapes disagree
            raise InputError(f"cannot rebuild '{name}' from {path}: {first_line(error)}") from error
        layers[name] = layer
        state |= named_tensors(layer, prefix=name)
    factors = [
        key
        for name, layer in layers.items()
        if isinstance(layer, UpdatedLayer)
        for key in named_tensors(layer.update, prefix=f"{name}.update")
    ]
    for name in (*adapter.trainable, *factors):
        if name not in adapter.tensors:
            raise InputError(f"{path} is damaged: '{name}' is missing")
    for name, tensor in adapter.tensors.items():
        if name not in state or state[name].shape != tensor.shape:
            raise InputError(
                f"{path} does not fit this model, which has no '{name}' of shape "
                f"{tuple(tensor.shape)}"
            )
    return layers, state


def is_source_of(model: nn.Module, path: StrPath) -> bool:
    """Whether the adapter at `path` was made from this model's weights."""
    adapter = read_adapter(path)
    try:
        _check_source(model, adapter, source_fingerprint(model), path)
    except InputError:
        return False
    return True


def _origin_to_save(model: nn.Module) -> Origin:
    if origin := origin_of(model):
        return origin
    for name, module in model.named_modules():
        if origin_of(module):
            raise InputError(f"save_adapter needs the prepared module itself: pass its '{name}'")
    raise InputError("no adapter to save: call save_adapter after prepare or divide, before merge")


def _unchanged(tensor: Tensor, original: str | None) -> bool:
    return original is not None and not tensor.requires_grad and digest(tensor) == original


def named_tensors(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """The state dict's own tensors, with a shared one under its first name only.

    An update does not rename the tensors of its layer: "conv.base.bias" is "conv.bias" here.
    """
    kept = set(map(id, module.state_dict(keep_vars=True).values()))
    named = chain(module.named_parameters(prefix), module.named_buffers(prefix))
    renamed = {
        f"{name}.base.{own}": f"{name}.{own}"
        for name, layer in module.named_modules(prefix=prefix)
        if isinstance(layer, UpdatedLayer)
        for own in layer.base.state_dict()
    }
    return {renamed.get(name, name): tensor for name, tensor in named if id(tensor) in kept}


def _head(model: nn.Module) -> dict[str, Tensor]:
    """The tensors of its linear layers. A user's new head starts at other values each time."""
    return {
        name: tensor
        for prefix, module in model.named_modules()
        if isinstance(module, nn.Linear) and is_in_head(model, prefix)
        for name, tensor in module.named_parameters(prefix)
    }


def _check_source(
    model: nn.Module, adapter: Adapter, fingerprint: dict[str, str], path: StrPath
) -> None:
    exempt = _head(model).keys() & adapter.tensors | {*models.backbone_of(model).position_names()}
    wanted = adapter.fingerprint.items()
    wrong = [
        name for name, value in wanted if fingerprint.get(name) != value and name not in exempt
    ]
    if wrong:
        source = f" ({adapter.info.model})" if adapter.info.model else ""
        fault = "differs" if wrong[0] in fingerprint else "is missing"
        raise InputError(
            f"{path} was made for other weights{source}: this model's '{wrong[0]}' {fault}, and "
            f"{len(wrong)} of {len(adapter.fingerprint)} tensors do not match"
        )


def _build_atom_layer(
    name: str, conv: nn.Module, adapter: Adapter, algorithm: str
) -> tuple[nn.Module, ClosedForm | None]:
    if why := AtomConv2d.refusal(conv):
        raise InputError(f"the adapter divides '{name}', but this model's cannot be: {why}")
    assert isinstance(conv, nn.Conv2d)
    rows, l1 = kernel_rows(conv), adapter.layers[name].l1
    atoms = adapter.tensors[f"{name}.atoms"]
    if l1 is None:
        codes = adapter.tensors[f"{name}.coefficients"]
    else:
        source_atoms = adapter.source_atoms[name]
        codes = orthonormal_codes(rows, source_atoms.to(rows.device), l1)
    layer = AtomConv2d.from_conv(conv, atoms=atoms, coefficients=codes, algorithm=algorithm)
    return layer, None if l1 is None else ClosedForm(source_atoms, l1, digest(layer.coefficients))


def _build_linear_layer(
    name: str, source: nn.Module, adapter: Adapter
) -> tuple[nn.Module, ClosedForm | None]:
    if why := AtomLinear.refusal(source):
        raise InputError(f"the adapter divides '{name}', but this model's cannot be: {why}")
    assert isinstance(source, nn.Linear | nn.Conv2d)
    layer = AtomLinear.from_linear(source, len(adapter.tensors[f"{name}.atoms"]))
    rebuilt = adapter.layers[name].l1 is not None
    return layer, ClosedForm(None, 0.0, digest(layer.coefficients)) if rebuilt else None


def _build_updated_layer(name: str, base: nn.Module, kind: str, rank: int | None) -> nn.Module:
    if not isinstance(base, (nn.Conv2d, nn.Linear, AtomConv2d)):
        raise InputError(f"the adapter updates '{name}', but it is a {type(base).__name__} here")
    return UpdatedLayer(base, UPDATES[kind], rank or 0, torch.Generator())
