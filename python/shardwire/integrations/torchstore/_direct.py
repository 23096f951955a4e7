"""`direct_rdma=True`: a state dict that is read from the trainers' own memory, as a share."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

import shardwire as sw
from shardwire.integrations.torchstore._connection import Connection
from shardwire.integrations.torchstore._tensors import current_streams


@dataclass
class _Source:
    dtype: torch.dtype | None
    tensors: dict[str, Any]
    share: sw.Share | None = None
    version: int = 0


@dataclass
class _Destination:
    tensors: dict[str, Any] = field(default_factory=dict)
    subscription: sw.Subscription | None = None


def _check_tensors(leaves: dict[str, Any]) -> None:
    for name, leaf in leaves.items():
        if not isinstance(leaf, torch.Tensor):
            kind = type(leaf).__name__
            raise TypeError(f"direct_rdma=True moves only tensors, and '{name}' is a {kind}")


class DirectSync:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sources: dict[str, _Source] = {}
        self._destinations: dict[tuple[str, bool], _Destination] = {}

    async def put(
        self,
        key: str,
        leaves: dict[str, Any] | None,
        dtype: torch.dtype | None,
        preserved: Collection[str],
    ) -> None:
        if leaves is not None:
            _check_tensors(leaves)
            self._sources.setdefault(key, _Source(dtype, leaves)).tensors = leaves
        elif key not in self._sources:
            raise AssertionError(f"the first put_state_dict of '{key}' needs a state dict")
        source = self._sources[key]
        if dtype not in (None, source.dtype):
            raise ValueError(f"'{key}' was first put with transfer_dtype={source.dtype}")
        streams = current_streams(source.tensors.values())
        await self._connection.write(self._publish, key, source, preserved, streams)

    def _publish(
        self, key: str, source: _Source, preserved: Collection[str], streams: object
    ) -> None:
        if source.share is None:
            in_job = dist.is_initialized()
            uncast = dict.fromkeys(source.tensors.keys() & preserved)
            source.share = self._connection.volume.share(
                key,
                lambda: source.tensors,
                rank=dist.get_rank() if in_job else 0,
                world_size=dist.get_world_size() if in_job else 1,
                dtype=source.dtype,
                dtype_overrides=None if source.dtype is None else uncast,
                replace=True,
            )
        source.share.publish(source.version + 1, stream=streams)
        source.version += 1

    async def get(self, key: str, leaves: dict[str, Any], strict: bool) -> None:
        _check_tensors(leaves)
        # A call that overlaps another needs a subscription of its own.
        destination = self._destinations.pop((key, strict), None) or _Destination()
        destination.tensors = leaves
        try:
            subscription = await asyncio.to_thread(self._subscribed, key, destination, strict)
            await subscription.pull_async()
        finally:
            kept = self._destinations.setdefault((key, strict), destination)
            if kept is not destination and destination.subscription is not None:
                destination.subscription.close()

    def _subscribed(self, key: str, destination: _Destination, strict: bool) -> sw.Subscription:
        client = self._connection.client
        if destination.subscription is None:
            destination.subscription = client.subscribe(
                key, lambda: destination.tensors, strict=strict, cast=True
            )
        # A pull would wait for trainers that may never come.
        if destination.subscription.available() is None and not any(
            model.name == key and model.runs for model in client.survey(key, keys=False).models
        ):
            raise sw.KeyNotFound(f"no process has put '{key}' with direct_rdma=True")
        return destination.subscription
