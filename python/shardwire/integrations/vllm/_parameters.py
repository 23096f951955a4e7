"""Which of a vLLM model's parameters an update must write."""

from collections.abc import Iterable
from typing import Any

import torch
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_LOAD_TENSORS

from shardwire.integrations._engine import unwritten_parameters


def _bare(name: str) -> str:
    """Without what LoRA's wrappers add."""
    return name.replace(".base_layer.", ".")


class RequiredParameters:
    """Take this outside a layerwise reload, which replaces the parameters."""

    def __init__(self, model: Any, *, borrows_vocabulary: bool) -> None:
        """`borrows_vocabulary` is for a draft, which may use its target's embedding and head."""
        loaded_at_start = {_bare(name) for name in vars(model).get("_required_params") or ()}
        self._model = model
        self._names: dict[torch.Tensor, list[str]] = {}
        self._padded: set[str] = set()
        required = {}
        for path, layer in model.named_modules(remove_duplicate=False):
            is_vocabulary = isinstance(layer, VocabParallelEmbedding)
            for name, parameter in layer.named_parameters(path, recurse=False):
                self._names.setdefault(parameter, []).append(_bare(name))
                if is_vocabulary or getattr(parameter, "fill_on_reload", False):
                    self._padded.add(_bare(name))
                if not self._is_loadable(parameter) or (is_vocabulary and borrows_vocabulary):
                    continue
                # An attention layer's own parameters are scales that have defaults.
                is_optional = is_deferred_attention_layer(layer)
                if _bare(name) in loaded_at_start if loaded_at_start else not is_optional:
                    required[parameter] = self._names[parameter][0]
        self._required = {name: parameter for parameter, name in required.items()}

    def _is_loadable(self, parameter: torch.Tensor) -> bool:
        """Not one that vLLM derives from others, nor another model's."""
        owner = vars(self._model).get("_ckpt_owner")
        return owner is None or getattr(parameter, "_ckpt", [None])[0] is owner

    def unfilled_by(self, views: Iterable[torch.Tensor]) -> list[str]:
        return unwritten_parameters(self._required, views, padded=self._padded)

    def not_among(self, names: Iterable[str], loaded: Iterable[str]) -> list[str]:
        """Those of `names` that `load_weights` has not reported, under any name of theirs."""
        reported = set(map(_bare, loaded))
        return [name for name in names if reported.isdisjoint(self._names[self._required[name]])]

    def untouched_by(self, names: Iterable[str], views: Iterable[torch.Tensor]) -> list[str]:
        written = {view.untyped_storage() for view in views}
        return [name for name in names if self._required[name].untyped_storage() not in written]

    def storages(self) -> set[torch.UntypedStorage]:
        return {parameter.untyped_storage() for parameter in self._required.values()}

    def all(self) -> list[str]:
        return list(self._required)

    def partly_loaded(self) -> list[str]:
        """In a layerwise reload: those of layers that still wait for some of their elements."""
        names: list[str] = []
        for path, layer in self._model.named_modules():
            info = get_layerwise_info(layer)
            if not info.can_load() or info.load_numel == 0:
                continue
            sizes = {
                _bare(name): parameter.numel()
                for name, parameter in layer.named_parameters(path, recurse=False)
                if _bare(name) in self._required
                and name.rpartition(".")[2] not in SKIP_LOAD_TENSORS
            }
            if info.load_numel < sum(sizes.values()) and self._padded.isdisjoint(sizes):
                names += sizes
        return names
