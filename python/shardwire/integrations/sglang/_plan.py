"""Where the published keys go in an SGLang model, and which parameters they leave out."""

import dataclasses
import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

import shardwire as sw
from shardwire.integrations._engine import checkpoint_name, unwritten_parameters


def memory_of(model: Any) -> list[object]:
    """A plan holds for as long as this stays the same."""
    tensors = (*model.parameters(), *model.buffers())
    return [(each.data_ptr(), each.shape, each.stride(), each.dtype) for each in tensors]


def _only(keys: Mapping[str, Any], ending: str) -> str | None:
    found = [key for key in keys if key.endswith(ending)]
    return found[0] if len(found) == 1 else None


def _may_be_padded(layer: Any, parameter: torch.Tensor, is_quantised: bool) -> bool:
    if isinstance(layer, FusedMoE):
        is_marked = getattr(parameter, "weight_padded", False)
        return bool(is_quantised or is_marked or layer.use_flashinfer_trtllm_moe)
    return isinstance(layer, VocabParallelEmbedding)


class Plan:
    def __init__(self, runner: Any, keys: Mapping[str, sw.TensorType]) -> None:
        model = runner.model
        self.keys, self.memory = keys, memory_of(model)
        types = {checkpoint_name(key): kind for key, kind in keys.items()}
        if len(types) < len(keys):
            raise sw.InvalidArgument("some published keys differ only by the names of wrappers")
        head, embedding = _only(types, "lm_head.weight"), _only(types, "embed_tokens.weight")
        is_tied = embedding and getattr(runner.model_config.hf_config, "tie_word_embeddings", False)
        if head and is_tied and not _only(dict(model.named_parameters()), "lm_head.weight"):
            del types[head]  # Some loaders copy both keys to one place, which would stage them.

        # SGLang's own updates give a loader any buckets of keys, so it must be incremental.
        self._traced = sw.layouts.trace(
            model.load_weights, types, cast=True, incremental=True, fills_padding=True
        )
        self.load = self._traced.load
        self.destinations = self._traced.destinations
        if head and is_tied and all(part.key != head for part in self.destinations):
            # With two keys for one destination, a pull refuses a head that was trained apart.
            tied = [part for part in self.destinations if part.key == embedding]
            self.destinations += [
                dataclasses.replace(part, key=head) for part in tied if part.tensor is not None
            ]

        parameters, padded = {}, set()
        for name, layer, parameter in self._required(model):
            parameters[name] = parameter
            if _may_be_padded(layer, parameter, runner.model_config.quantization is not None):
                padded.add(name)
        missing = unwritten_parameters(parameters, self._traced.written, padded=padded)
        # Where untraced keys go shows only in a real load.
        self._doubtful = {
            name: parameters[name]
            for name in missing
            if self._traced.untraced and parameters[name].is_floating_point()
        }
        self.unwritten = [name for name in missing if name not in self._doubtful]

    @staticmethod
    def _required(model: Any) -> Iterator[tuple[str, Any, torch.Tensor]]:
        for name, parameter in model.named_parameters():
            layer = model.get_submodule(name.rpartition(".")[0])
            if not isinstance(layer, RadixAttention):  # Its own are scales that have defaults.
                yield name, layer, parameter

    def begin(self, ignore: Sequence[str]) -> None:
        """The first writes of an update."""
        for view, value in self._traced.padding:
            view.fill_(value)
        for name, parameter in self._doubtful.items():
            if not any(fnmatch.fnmatchcase(name, pattern) for pattern in ignore):
                parameter.fill_(torch.nan)

    def unwritten_by_loader(self) -> list[str]:
        return [name for name, each in self._doubtful.items() if each.float().isnan().any()]
