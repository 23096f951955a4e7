"""A model's embedding and head, which may be one tensor, or those of another model."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

import shardwire as sw


class Vocabulary:
    def __init__(self, model: Any, model_config: Any, target: Any) -> None:
        """`target` is the model whose tensors a draft may have borrowed, or None."""
        self._layers = [
            layer
            for layer in model.modules()
            if isinstance(layer, VocabParallelEmbedding) and hasattr(layer, "weight")
        ]
        self._storages = {layer.weight.untyped_storage() for layer in self._layers}
        self._targets = (
            {each.untyped_storage() for each in target.parameters()} if target else set()
        )
        configs = model_config.hf_config, model_config.hf_text_config
        self._config_ties = any(getattr(each, "tie_word_embeddings", False) for each in configs)

    def holds(self, view: torch.Tensor) -> bool:
        return view.untyped_storage() in self._storages

    def is_borrowed(self, view: torch.Tensor) -> bool:
        return view.untyped_storage() in self._targets

    def fits_borrowed(self, shape: tuple[int, ...]) -> bool:
        """For a key whose destination only the loader knows."""
        fitting = {
            self.is_borrowed(layer.weight)
            for layer in self._layers
            if shape == (layer.org_vocab_size, layer.embedding_dim)
        }
        if len(fitting) > 1:
            raise sw.Unsupported(
                "the draft borrows only one of its embedding and head, and its loader cannot be "
                "traced, so an update might write into the target model"
            )
        return fitting == {True}

    def tied_head(self, keys: Mapping[str, sw.TensorType]) -> str | None:
        """The key that a live model has for its tied head, which a loader may reject."""
        names = [key for key in keys if key.endswith("lm_head.weight")]
        if len(names) != 1 or sum(each == keys[names[0]] for each in keys.values()) < 2:
            return None
        heads = {layer.weight for layer in self._layers if isinstance(layer, ParallelLMHead)}
        tables = {layer.weight for layer in self._layers if not isinstance(layer, ParallelLMHead)}
        # A pipeline stage may have no head to tell by.
        is_tied = heads <= tables if heads else self._config_ties
        return names[0] if is_tied and not any(map(self.is_borrowed, heads)) else None
