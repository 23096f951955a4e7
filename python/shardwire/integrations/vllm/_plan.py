"""Where each published key goes on this rank, according to the model's own `load_weights`."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload import check_plannable, plan_loads
from vllm.model_executor.model_loader.reload.direct import mark_loaded, reloads_directly

import shardwire as sw
from shardwire.integrations._engine import checkpoint_name
from shardwire.integrations.vllm._parameters import RequiredParameters
from shardwire.integrations.vllm._vocabulary import Vocabulary

_logger = init_logger("vllm.shardwire")
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def can_trace(model: Any) -> bool:
    try:
        check_plannable(model)
    except RuntimeError as refusal:
        _logger.warning("shardwire stages every key whole on every rank: %s", refusal)
        return False
    return True


class _Recorder(TorchDispatchMode):
    """Notes which keys a loader takes values from, and which views of the model it writes."""

    def __init__(self, unused: Iterable[str], storages: set[torch.UntypedStorage]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.unused = set(unused)
        self.keys: dict[StorageWeakRef, str] = {}
        self.writes: list[torch.Tensor] = []
        self._storages = storages

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = () if func.is_view else tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        for tensor in tensors:
            self.unused.discard(self.keys.get(StorageWeakRef(tensor.untyped_storage()), ""))
        # With one tensor alone it is a fill, as of padding.
        is_write = func._schema.is_mutable and len(tensors) > 1
        if is_write and tensors[0].untyped_storage() in self._storages:
            self.writes.append(tensors[0])
        return func(*args, **(kwargs or {}))


class Plan:
    """With `traced`, make it within a reload. Without, every key goes through `load_weights`."""

    def __init__(
        self,
        model: Any,
        keys: Mapping[str, sw.TensorType],
        required: RequiredParameters,
        vocabulary: Vocabulary,
        *,
        traced: bool,
    ) -> None:
        self.keys = keys
        self.parts: list[sw.Part] = []
        self.left_out: set[str] = set()
        """Keys of a draft that would go into its target's tensors."""
        self.is_checked = False
        """An update has shown that it reads every key and fills every parameter."""
        self._model, self._required, self._traced = model, required, traced
        self._vocabulary = vocabulary
        self._written: set[str] = set()
        self._loaded: set[str] = set()
        self._reports_loads = True
        self._recorder = _Recorder((), set())
        head = vocabulary.tied_head(keys)
        for_loader = {key: each for key, each in keys.items() if key != head}
        if traced:
            self._trace(for_loader)
        else:
            for key in for_loader:
                self._stage(key)
        self._unfilled = required.unfilled_by(self._views()) if traced else required.all()
        if head is not None:
            self._tie_head(head)

    def _direct_parts(self) -> list[sw.Part]:
        return [part for part in self.parts if not isinstance(part, sw.Staged)]

    def _views(self) -> list[torch.Tensor]:
        return [part.tensor for part in self._direct_parts()]

    def _stage(self, key: str) -> None:
        if self._vocabulary.fits_borrowed(self.keys[key].shape):
            self.left_out.add(key)
        else:
            self.parts.append(sw.Staged(key))

    def _trace(self, keys: Mapping[str, sw.TensorType]) -> None:
        types = {
            key: ParamMeta(checkpoint_name(key), getattr(torch, each.dtype), each.shape)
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
                self._stage(key)
                continue
            for box, view in targets:
                if self._vocabulary.is_borrowed(view):
                    self.left_out.add(key)
                    continue
                where = sw.Slice([low for low, _ in box], [high - low for low, high in box])
                self.parts.append(sw.Part(key, view, where, meta.shape))
            for write in plan.entries[meta.name].writes:
                self._written.add(f"{write.module}.{write.tensor}".lstrip("."))

    def _tie_head(self, head: str) -> None:
        """Given the embedding's place, the head is compared with it and is not read again."""
        twins = [
            part
            for part in self._direct_parts()
            if self._vocabulary.holds(part.tensor) and self.keys[part.key] == self.keys[head]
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
        if not self.is_checked:
            self._loaded = set()
            unused = () if self._traced else (part.key for part in self.parts)
            self._recorder = _Recorder(unused, self._required.storages())

    def load(self, group: list[tuple[str, torch.Tensor]]) -> None:
        if not self._traced:
            # Such a loader may keep a tensor until the rest of its layer has come.
            group = [(key, tensor.clone()) for key, tensor in group]
        weights = [(checkpoint_name(key), tensor) for key, tensor in group]
        if self.is_checked:
            self._model.load_weights(weights)
            return
        self._recorder.keys |= {StorageWeakRef(t.untyped_storage()): key for key, t in group}
        with self._recorder:
            loaded = self._model.load_weights(weights)
        self._reports_loads &= loaded is not None
        self._loaded.update(loaded or ())

    def unwritten_before_loading(self) -> list[str]:
        """Nothing is known yet if any key is staged, since that may fill any parameter."""
        return [] if self.stages else self._unfilled

    def unused_keys(self) -> set[str]:
        return self._recorder.unused

    def unwritten(self) -> list[str]:
        required = self._required
        if not reloads_directly(self._model):
            unreported = required.not_among(required.all(), self._loaded)
            return (unreported if self._reports_loads else []) + required.partly_loaded()
        views = self._views() + self._recorder.writes
        unfilled = required.unfilled_by(views)
        # A loader may also fill one out of the recorder's sight, and then its word must do.
        unseen = required.untouched_by(unfilled, views)
        return sorted({*unfilled} - {*unseen} | {*required.not_among(unseen, self._loaded)})
