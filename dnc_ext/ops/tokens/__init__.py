"""A transformer's operations on a CPU, on float32 tokens with channels in multiples of 32."""

from dnc_ext.ops.tokens.attention import attention
from dnc_ext.ops.tokens.chain import Chain, LayerNorm, Linear, token_chain
from dnc_ext.ops.tokens.matrices import RUN, pack_matrix
from dnc_ext.ops.tokens.statistics import token_statistics

__all__ = [
    "RUN",
    "Chain",
    "LayerNorm",
    "Linear",
    "attention",
    "pack_matrix",
    "token_chain",
    "token_statistics",
]
