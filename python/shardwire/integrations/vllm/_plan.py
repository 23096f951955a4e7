"""Where each published key goes on this rank, according to the model's own `load_weights`."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.logger import init_logger
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload import check_plannable, plan_loads
from vllm.model_executor.model_loader.reload.direct import mark_loaded, reloads_directly

import shardwire as sw
from shardwire.integrations.vllm._parameters import RequiredParameters

_logger = init_logger("vllm.shardwire")
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WRAPPERS = re.compile(r"^(module\.)+|\b(_orig_mod|_checkpoint_wrapped_module)\.")


def can_trace(model: Any) -> bool:
    try:
        check_plannable(model)
    except RuntimeError as refusal:
        _logger.warning("shardwire stages every key whole on every rank: %s", refusal)
        return False
    return True


def _checkpoint_name(key: str) -> str:
    return _WRAPPERS.sub("", key)


def _vocabulary_weights(model: Any, *, heads: bool | None = None) -> set[torch.Tensor]:
    return {
        layer.weight
        for layer in model.modules()
        if isinstance(layer, VocabParallelEmbedding)
        and hasattr(layer, "weight")
        and heads in (None, isinstance(layer, ParallelLMHead))
    }


def _tied_head(model: Any, keys: Mapping[str, sw.TensorType]) -> str | None:
    """A live model has a key for its tied head. A checkpoint has none, and a loader may object."""
    heads = [key for key in keys if key.endswith("lm_head.weight")]
    if len(heads) != 1 or sum(each == keys[heads[0]] for each in keys.values()) < 2:
        return None
    is_tied = _vocabulary_weights(model, heads=True) <= _vocabulary_weights(model, heads=False)
    return heads[0] if is_tied else None


class _UseRecorder(TorchDispatchMode):
    """Notes which of the tensors given to a loader it takes values from."""

    def __init__(self, unused: Iterable[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.unused = set(unused)
        self.keys: dict[StorageWeakRef, str] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in () if func.is_view else tree_leaves((args, kwargs)):
            if isinstance(value, torch.Tensor):
                self.unused.discard(self.keys.get(StorageWeakRef(value.untyped_storage()), ""))
        return func(*args, **(kwargs or {}))


class Plan:
    """With `traced`, make it within a reload. Without, every key goes through `load_weights`."""

    def __init__(
        self,
        model: Any,
        keys: Mapping[str, sw.TensorType],
        required: RequiredParameters,
        *,
        traced: bool,
    ) -> None:
        self.keys = keys
        self.parts: list[sw.Part] = []
        self.is_checked = False
        """An update has shown that it reads every key and fills every parameter."""
        self._model, self._required, self._traced = model, required, traced
        self._written: set[str] = set()
        self._loaded: set[str] | None = set()
        self._uses = _UseRecorder(())
        head = _tied_head(model, keys)
        for_loader = {key: each for key, each in keys.items() if key != head}
        if not traced:
            self.parts += map(sw.Staged, for_loader)
            self._unfilled = required.all()
            return
        self._trace(for_loader)
        self._unfilled = required.unfilled_by(part.tensor for part in self._direct_parts())
        if head is not None:
            self._tie_head(head)

    def _direct_parts(self) -> list[sw.Part]:
        return [part for part in self.parts if not isinstance(part, sw.Staged)]

    def _trace(self, keys: Mapping[str, sw.TensorType]) -> None:
        types = {
            key: ParamMeta(_checkpoint_name(key), getattr(torch, each.dtype), each.shape)
            for key, each in keys.items()
        }
        try:
            plan = plan_loads(self._model, types.values())
        except (RuntimeError, ValueError) as error:
            raise sw.InvalidArgument(
                f"{type(self._model).__name__} cannot load the published keys: {error}"
            ) from error
        for key, meta in types.items():
            targets = plan.get_dest(meta.name)
            if targets is None or not all(
                view.dtype == meta.dtype or (view.dtype in _CASTABLE and meta.dtype in _CASTABLE)
                for _, view in targets
            ):
                self.parts.append(sw.Staged(key))
                continue
            for box, view in targets:
                where = sw.Slice([low for low, _ in box], [high - low for low, high in box])
                self.parts.append(sw.Part(key, view, where, meta.shape))
            for write in plan.entries[meta.name].writes:
                self._written.add(f"{write.module}.{write.tensor}".lstrip("."))

    def _tie_head(self, head: str) -> None:
        """Given the embedding's place, the head is compared with it and is not read again."""
        tables = {weight.untyped_storage() for weight in _vocabulary_weights(self._model)}
        twins = [
            part
            for part in self._direct_parts()
            if part.tensor.untyped_storage() in tables and self.keys[part.key] == self.keys[head]
        ]
        if len({part.key for part in twins}) == 1:
            self.parts += [dataclasses.replace(part, key=head) for part in twins]

    @property
    def stages(self) -> bool:
        return any(isinstance(part, sw.Staged) for part in self.parts)

    def begin(self) -> None:
        """Call it at the start of each reload."""
        for name in self._written:
            mark_loaded(self._model, name)
        self._loaded = set()
        self._uses = _UseRecorder(
            () if self._traced or self.is_checked else (p.key for p in self.parts)
        )

    def load(self, group: list[tuple[str, torch.Tensor]]) -> None:
        if not self._traced:
            # Such a loader may keep a tensor until the rest of its layer has come.
            group = [(key, tensor.clone()) for key, tensor in group]
        weights = [(_checkpoint_name(key), tensor) for key, tensor in group]
        if self._uses.unused:
            self._uses.keys |= {StorageWeakRef(t.untyped_storage()): key for key, t in group}
            with self._uses:
                loaded = self._model.load_weights(weights)
        else:
            loaded = self._model.load_weights(weights)
        # Not every model reports what it has loaded.
        self._loaded = None if loaded is None or self._loaded is None else self._loaded | {*loaded}

    def unwritten_before_loading(self) -> list[str]:
        """Nothing is known yet if any key is staged, since that may fill any parameter."""
        return [] if self.stages else self._unfilled

    def unused_keys(self) -> set[str]:
        return self._uses.unused

    def unwritten(self) -> list[str]:
        if self._loaded is None:
            return []
        unwritten = self._required.not_among(self._unfilled, self._loaded)
        return unwritten + ([] if reloads_directly(self._model) else self._required.partly_loaded())
