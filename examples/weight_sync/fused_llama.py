"""One tensor-parallel rank of a Llama, with its parameters fused as inference engines fuse them."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from shardwire import layouts

VOCAB_MULTIPLE = 64


def summed(partial: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    dist.all_reduce(partial, group=group)
    return partial


class Attention(nn.Module):
    def __init__(self, config: Any, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.heads, self.kv_heads = layouts.heads_of_rank(
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            rank=group.rank(),
            world_size=group.size(),
        )
        self.head_dim = config.head_dim
        self.theta = config.rope_parameters["rope_theta"]
        self.rows = [len(heads) * self.head_dim for heads in (self.heads, *[self.kv_heads] * 2)]
        self.qkv_proj = nn.Linear(config.hidden_size, sum(self.rows), bias=False)
        self.o_proj = nn.Linear(self.rows[0], config.hidden_size, bias=False)

    def rotated(self, states: torch.Tensor) -> torch.Tensor:
        frequencies = self.theta ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = torch.outer(torch.arange(states.shape[-2]), frequencies).repeat(1, 2)
        first, second = states.chunk(2, dim=-1)
        return states * angles.cos() + torch.cat([-second, first], dim=-1) * angles.sin()

    def forward(self, hidden: torch.Tensor) -> Any:
        q, k, v = (
            states.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for states in self.qkv_proj(hidden).split(self.rows, dim=-1)
        )
        mixed = functional.scaled_dot_product_attention(
            self.rotated(q), self.rotated(k), v, is_causal=True, enable_gqa=True
        )
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, config: Any, group: dist.ProcessGroup) -> None:
        super().__init__()
        size = config.intermediate_size
        self.units = layouts.chunk(size, rank=group.rank(), world_size=group.size())
        self.gate_up_proj = nn.Linear(config.hidden_size, 2 * len(self.units), bias=False)
        self.down_proj = nn.Linear(len(self.units), config.hidden_size, bias=False)

    def forward(self, hidden: torch.Tensor) -> Any:
        gate, up = self.gate_up_proj(hidden).chunk(2, dim=-1)
        return self.down_proj(functional.silu(gate) * up)


class Layer(nn.Module):
    def __init__(self, config: Any, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group = group
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, group)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Mlp(config, group)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden + summed(self.self_attn(self.input_layernorm(hidden)), self.group)
        return hidden + summed(self.mlp(self.post_attention_layernorm(hidden)), self.group)


class Decoder(nn.Module):
    def __init__(self, config: Any, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group = group
        rows = math.ceil(config.vocab_size / group.size() / VOCAB_MULTIPLE) * VOCAB_MULTIPLE
        self.token_ids = range(group.rank() * rows, (group.rank() + 1) * rows)
        self.embed_tokens = nn.Embedding(rows, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config, group) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, tokens: torch.Tensor) -> Any:
        mine = (tokens >= self.token_ids.start) & (tokens < self.token_ids.stop)
        embedded = self.embed_tokens((tokens - self.token_ids.start) * mine) * mine.unsqueeze(-1)
        hidden = summed(embedded, self.group)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.norm(hidden)


class FusedLlama(nn.Module):
    def __init__(self, config: Any, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group = group
        self.vocab_size = config.vocab_size
        self.model = Decoder(config, group)
        self.lm_head = nn.Linear(config.hidden_size, len(self.model.token_ids), bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight
        self.requires_grad_(False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mine = self.lm_head(self.model(tokens))
        logits = [torch.empty_like(mine) for _ in range(self.group.size())]
        dist.all_gather(logits, mine, group=self.group)
        return torch.cat(logits, dim=-1)[..., : self.vocab_size]
