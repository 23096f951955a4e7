"""Helpers that map a model's fused, padded or sharded tensors to the keys that they hold.

Each returns Parts that are views of the tensor given, for `share` and `subscribe` alike. They take
torch tensors and NumPy arrays. Sizes that do not divide are split as `torch.chunk` does.
"""

from shardwire.layouts._attention import fused_qkv, grouped_qkv, heads_of_rank
from shardwire.layouts._experts import stacked_experts
from shardwire.layouts._models import tensor_parallel
from shardwire.layouts._ranges import chunk
from shardwire.layouts._rules import Rule, Section
from shardwire.layouts._scales import block_scales
from shardwire.layouts._tensors import (
    flat_buffer,
    fused_gate_up,
    padded_vocab,
    sharded,
    tied,
    transposed,
)
from shardwire.layouts._trace import Trace, trace

__all__ = [
    "Rule",
    "Section",
    "Trace",
    "block_scales",
    "chunk",
    "flat_buffer",
    "fused_gate_up",
    "fused_qkv",
    "grouped_qkv",
    "heads_of_rank",
    "padded_vocab",
    "sharded",
    "stacked_experts",
    "tensor_parallel",
    "tied",
    "trace",
    "transposed",
]
