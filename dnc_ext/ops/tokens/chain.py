"""token_chain: a LayerNorm, one linear layer or an MLP, and a residual, in one pass each way."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dnc_ext.ops import native
from dnc_ext.ops.tokens.matrices import RUN, weight_gradient

ACTIVATIONS = ("gelu", "tanh_gelu", "quick_gelu")


class LayerNorm(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float


class Linear(NamedTuple):
    outputs: int
    product: int  # an index of PRODUCTS
    packed: Callable[[int, bool], Tensor]  # the weight, as `pack_matrix(weight, …)` gives it
    weight: Tensor | None = None  # (outputs, inputs), if it needs a gradient
    bias: Tensor | None = None


class Chain(NamedTuple):
    """second(activation(first(norm(x)))), or first(norm(x)) without a second layer."""

    norm: LayerNorm | None
    first: Linear
    second: Linear | None = None
    activation: str = "gelu"
    share: float = 1  # of the tokens, that the weights' gradients are estimated from
    backward: int | None = None  # the gradients' product, if it is not the layers' own

    @property
    def layers(self) -> tuple[Linear, ...]:
        return (self.first,) if self.second is None else (self.first, self.second)


def token_chain(x: Tensor, chain: Chain, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """chain(x) + residual, for tokens (…, c), and an alias of x.

    Give the alias to whatever else reads x: the backward pass then adds the two gradients as it
    writes one.
    """
    norm, second = chain.norm or (None, None), chain.second or _NO_LAYER
    weights = *norm[:2], chain.first.weight, chain.first.bias, second.weight, second.bias
    tensors = x, residual, *weights
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        skips = residual is x
        y, alias = _Chain.apply(chain, skips, x.contiguous(), None if skips else residual, *weights)
        return y, alias
    return _forward(chain, x.contiguous(), residual, None), x


_NO_LAYER = Linear(0, 0, lambda *_: torch.empty(0))


def _arguments(chain: Chain, x: Tensor, backward: bool) -> dict[str, Any]:
    """What both passes take, but for the maps."""
    products = [(backward and chain.backward) or layer.product for layer in chain.layers]
    packed = [layer.packed(p, backward) for layer, p in zip(chain.layers, products, strict=True)]
    return {
        "inputs": x.shape[-1],
        "inner": 0 if chain.second is None else chain.first.outputs,
        "products": products,
        "first": packed[0],
        "second": packed[-1],
        "activation": ACTIVATIONS.index(chain.activation),
        "eps": chain.norm.eps if chain.norm else 0.0,
    }


def _forward(chain: Chain, x: Tensor, residual: Tensor | None, trace: Tensor | None) -> Tensor:
    outputs = chain.layers[-1].outputs
    y = x.new_empty(*x.shape[:-1], outputs)
    native.launch(
        "chain_forward",
        **_arguments(chain, x, False),
        x=x,
        y=y.view(-1, outputs),
        residual=None if residual is None else residual.contiguous(),
        trace=trace,
        norm_weight=chain.norm and chain.norm.weight,
        norm_bias=chain.norm and chain.norm.bias,
        first_bias=chain.first.bias,
        second_bias=chain.second and chain.second.bias,
    )
    return y


class _Chain(torch.autograd.Function):
    """Saves x, the activation's input, and the weights as packed for backward."""

    @staticmethod
    def forward(
        ctx: Any, chain: Chain, skips: bool, x: Tensor, residual: Tensor | None, *weights: Any
    ) -> tuple[Tensor, Tensor]:
        trace = None
        if chain.second is not None:
            words = chain.first.outputs // (2 if chain.first.product else 1)
            trace = x.new_empty((x.shape[:-1].numel(), words), dtype=torch.int32)
        y = _forward(chain, x, x if skips else residual, trace)
        ctx.arguments = _arguments(chain, x, True)
        packed = (ctx.arguments.pop(name) for name in ("first", "second"))
        ctx.save_for_backward(x, trace, *weights[:2], *packed)
        ctx.skips, ctx.share, ctx.shape = skips, chain.share, y.shape
        ctx.set_materialize_grads(False)
        return y, x.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Any, grad_skip: Any) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        needs, inner, products = (
            ctx.needs_input_grad,
            *map(ctx.arguments.get, ("inner", "products")),
        )
        grad_y = x.new_zeros(ctx.shape) if grad_y is None else grad_y.contiguous()
        if ctx.skips:
            grad_skip = grad_y if grad_skip is None else grad_y + grad_skip
        inputs, outputs, rows = x.shape[-1], grad_y.shape[-1], x.shape[:-1].numel()
        if ctx.share < 1:
            rows = min(rows, RUN * max(1, round(ctx.share * rows / RUN)))
        widths = {"x": inputs, "grad_hidden": inner, "hidden": inner, "grad_y": outputs}
        sample: dict[str, Any] = {
            name: x.new_empty(rows, width) if width and (needs[6] or needs[8]) else None
            for name, width in widths.items()
        }
        grad_x, sums = torch.empty_like(x), x.new_empty(2 * inputs + inner + outputs)
        native.launch(
            "chain_backward",
            **ctx.arguments,
            **dict(
                zip(("trace", "norm_weight", "norm_bias", "first", "second"), saved, strict=True)
            ),
            **{f"{name}_sample": part for name, part in sample.items()},
            x=x,
            grad_y=grad_y.view(-1, outputs),
            grad_skip=None if grad_skip is None else grad_skip.contiguous(),
            grad_x=grad_x,
            sums=sums,
        )
        norm_weight, norm_bias, hidden_bias, last_bias = sums.split(
            [inputs, inputs, inner, outputs]
        )
        first = second = None
        if needs[6]:
            grad = sample["grad_hidden" if inner else "grad_y"]
            first = weight_gradient(sample["x"], grad, products[0])
        if needs[8]:
            second = weight_gradient(sample["hidden"], sample["grad_y"], products[1])
        layers = first, hidden_bias if inner else last_bias, second, last_bias
        grads = None, None, grad_x, grad_y, norm_weight, norm_bias, *layers
        return tuple(grad if need else None for grad, need in zip(grads, needs, strict=True))
