"""What a read-out takes of a transformer's layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.ops import native
from dnc_ext.ops.tokens.matrices import RUN

EPS = 1e-5


def token_statistics(tokens: Tensor, prefix: int) -> list[Tensor]:
    """Standardises each token of (N, T, c). Gives the first, and the mean and standard deviation
    of those after the `prefix`, each (N, c) in float32."""
    if not _has_kernel(tokens, prefix):
        return token_statistics_reference(tokens, prefix)
    found = tokens.new_empty(3, len(tokens), tokens.shape[2])
    maps = {"tokens": tokens.contiguous(), "statistics": found}
    native.launch("token_statistics", **maps, prefix=prefix, eps=EPS)
    return list(found)


def token_statistics_reference(tokens: Tensor, prefix: int) -> list[Tensor]:
    tokens = F.layer_norm(tokens.float(), tokens.shape[-1:], eps=EPS)
    mean = tokens[:, prefix:].mean(1)
    variance = tokens[:, prefix:].square().mean(1) - mean.square()
    return [tokens[:, 0].clone(), mean, variance.clamp_min(0).sqrt()]


def _has_kernel(tokens: Tensor, prefix: int) -> bool:
    """An export must see torch's operations."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and native.is_plain(tokens)
        and not tokens.requires_grad
        and tokens.shape[1] > prefix
        and tokens.shape[2] % RUN == 0
        and native.backend(tokens.device) == "cpu"
        and native.available(tokens.device)
    )
