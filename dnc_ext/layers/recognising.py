"""Knows the blocks of timm and transformers that `blocks.py` can run, by their parts."""

from typing import Any

from torch import nn

from dnc_ext.layers.atom_conv import AtomConv2d
from dnc_ext.layers.blocks import Block, ConvNeXtBlock, Link, TransformerBlock
from dnc_ext.layers.dense import Dense, is_dense
from dnc_ext.layers.replacing import is_layer_norm, is_timms, is_watched
from dnc_ext.layers.updated import UpdatedLayer

ACTIVATIONS = {
    "timm.GELU": "gelu",
    "timm.GELUTanh": "tanh_gelu",
    "timm.QuickGELU": "quick_gelu",
    "transformers.GELUActivation": "gelu",
}


def recognised(module: nn.Module) -> Block | None:
    """None for any other module, and for a variant, a hook or a dropout that needs torch."""
    if not (read := _READERS.get(_name(module))) or any(map(is_watched, module.modules())):
        return None
    try:
        return read(module)
    except (_Unusual, AttributeError):  # another release of the library may have other parts
        return None


class _Unusual(Exception):
    """A part that our kernels do not cover."""


def _timm_transformer(block: Any) -> Block:
    attn = block.attn
    _require(type(block).__module__.endswith(".vision_transformer"))  # other models have a Block
    _require(is_timms(attn, "Attention") and getattr(attn, "gate", None) is None)
    _require_idle(attn.q_norm, attn.k_norm, attn.attn_drop, getattr(attn, "norm", None))
    _require_idle(attn.proj_drop, block.drop_path1, block.drop_path2)
    links = (
        _link(block.norm1, _dense(attn.qkv)),
        _link(None, _dense(attn.proj, scale=_timm_scale(block.ls1))),
        _timm_mlp(block.norm2, block.mlp, _timm_scale(block.ls2)),
    )
    return TransformerBlock(block, links, attn.num_heads, float(attn.scale))


def _timm_convnext(block: Any) -> Block:
    conv = block.conv_dw
    _require_idle(block.shortcut, block.drop_path)
    _require(type(conv) in (nn.Conv2d, AtomConv2d, UpdatedLayer) and conv.padding_mode == "zeros")
    # Its result must have the shape of its input.
    sides = zip(conv.kernel_size, conv.dilation, strict=True)
    _require(conv.padding == tuple((size - 1) * step / 2 for size, step in sides))
    _require(conv.stride == (1, 1) and conv.in_channels == conv.out_channels)
    scale = None if block.gamma is None else (block, "gamma")
    return ConvNeXtBlock(block, (_timm_mlp(block.norm, block.mlp, scale),), conv)


def _transformers_dinov2(block: Any) -> Block:
    attn, mlp = block.attention, block.mlp
    _require(not (attn.training and attn.attention_dropout) and _name(mlp).endswith("MLP"))
    _require_idle(block.drop_path)
    last = _dense(mlp.fc2, scale=(block.layer_scale2, "lambda1"))
    links = (
        _link(block.norm1, _dense(attn.q_proj, attn.k_proj, attn.v_proj)),
        _link(None, _dense(attn.o_proj, scale=(block.layer_scale1, "lambda1"))),
        _link(block.norm2, _dense(mlp.fc1), last, activation=mlp.activation_fn),
    )
    return TransformerBlock(block, links, attn.num_attention_heads, float(attn.scaling))


_READERS = {
    "timm.Block": _timm_transformer,
    "timm.ConvNeXtBlock": _timm_convnext,
    "transformers.Dinov2Layer": _transformers_dinov2,
    "transformers.Dinov2WithRegistersLayer": _transformers_dinov2,
}


def _timm_mlp(norm: nn.Module, mlp: Any, scale: tuple[nn.Module, str] | None) -> Link:
    _require(is_timms(mlp, "Mlp"))
    _require_idle(mlp.drop1, mlp.norm, mlp.drop2)
    return _link(norm, _dense(mlp.fc1), _dense(mlp.fc2, scale=scale), activation=mlp.act)


def _timm_scale(module: nn.Module) -> tuple[nn.Module, str] | None:
    _require(type(module) is nn.Identity or is_timms(module, "LayerScale"))
    return None if type(module) is nn.Identity else (module, "gamma")


def _link(norm: Any, *layers: Dense, activation: Any = None) -> Link:
    if norm is not None:
        _require(is_layer_norm(norm) and norm.weight is not None and norm.bias is not None)
        _require(tuple(norm.normalized_shape) == (layers[0].inputs,))
    if activation is None:
        return Link(norm, layers)
    if type(activation) is nn.GELU:
        return Link(norm, layers, "gelu" if activation.approximate == "none" else "tanh_gelu")
    _require(_name(activation) in ACTIVATIONS)
    return Link(norm, layers, ACTIVATIONS[_name(activation)])


def _dense(*modules: Any, scale: tuple[nn.Module, str] | None = None) -> Dense:
    _require(all(map(is_dense, modules)) and len({m.bias is None for m in modules}) == 1)
    return Dense(modules, scale)


def _require_idle(*modules: Any) -> None:
    for module in modules:
        if module is not None and type(module) is not nn.Identity:
            rate = module.p if type(module) is nn.Dropout else module.drop_prob
            _require(not (module.training and rate))


def _require(condition: bool) -> None:
    if not condition:
        raise _Unusual


def _name(module: nn.Module) -> str:
    return f"{type(module).__module__.partition('.')[0]}.{type(module).__name__}"
