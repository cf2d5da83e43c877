"""Layers to time on a GPU, and the ways to run both passes. Each pays for all that it needs."""

import math
from functools import cache

import timm
import torch
from torch.nn import functional as F

from dnc_ext import atom_conv2d
from dnc_ext.ops.conv.kernel import ConvShape

MODELS = ("resnet18", "resnet50", "convnext_tiny")


@cache
def layers_of(*models, size=224):
    """The distinct layers that `divide` converts in these models, at batch 128 in bf16."""
    shapes = []

    def record(conv, inputs):
        if conv.in_channels > 3 and conv.kernel_size not in ((1, 1), conv.stride):
            sizes = conv.in_channels, conv.out_channels, tuple(inputs[0].shape[2:])
            atoms = conv.kernel_size, math.prod(conv.kernel_size)
            geometry = conv.stride, conv.padding, conv.dilation, conv.groups
            shapes.append(ConvShape(128, *sizes, *atoms, *geometry, torch.bfloat16))

    for name in models:
        with torch.device("meta"):
            model = timm.create_model(name).eval()
            for module in model.modules():
                if isinstance(module, torch.nn.Conv2d):
                    module.register_forward_pre_hook(record)
            model(torch.empty(1, 3, size, size))
    return list(dict.fromkeys(shapes))


def label(shape):
    kind = "depthwise" if shape.depthwise else f"to {shape.out_channels}"
    return f"{shape.batch}×{shape.size[0]}², {shape.in_channels} {kind} /{shape.stride[0]}"


def both_passes(convolve):
    """A trial's way: forward and backward through autograd, as a training step runs them."""

    def way(inputs):
        def call():
            x, atoms = (t.detach().requires_grad_() for t in (inputs.x, inputs.atoms))
            with torch.autocast(x.device.type, x.dtype, x.itemsize == 2, cache_enabled=False):
                y = convolve(x.permute(0, 3, 1, 2), atoms, inputs.coefficients, inputs.shape)
            grads = torch.autograd.grad(y, (x, atoms), inputs.grad_y.permute(0, 3, 1, 2))
            return y.detach().permute(0, 2, 3, 1), *grads

        return call

    return way


def algorithm(name):
    return both_passes(
        lambda x, atoms, mix, shape: atom_conv2d(x, atoms, mix, **shape.options, algorithm=name)
    )


@both_passes
def paper(x, atoms, coefficients, shape):
    """Every atom on every channel, then a 1×1 mix."""
    filters = atoms.repeat(shape.in_channels, 1, 1)[:, None]
    wide = F.conv2d(x, filters, **{**shape.options, "groups": shape.in_channels})
    return F.conv2d(wide, coefficients.flatten(1)[..., None, None], groups=shape.groups)
