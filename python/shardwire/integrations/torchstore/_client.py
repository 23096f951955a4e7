"""torchstore's calls on keys, made of puts and gets."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import shardwire as sw
from shardwire.integrations.torchstore._connection import Connection
from shardwire.integrations.torchstore._direct import DirectSync
from shardwire.integrations.torchstore._shard_versions import ShardVersions
from shardwire.integrations.torchstore._tensors import current_streams, to_put
from shardwire.integrations.torchstore._values import decode, encode

MAY_HAVE_ENDED = "if it was put, it was deleted, or the process that put it has ended"


@dataclass(unsafe_hash=True)
class TensorSlice:
    """A box of a tensor: `local_shape` elements from `offsets`. The other fields are not used."""

    offsets: Sequence[int]
    coordinates: Sequence[int] | None
    global_shape: Sequence[int]
    local_shape: Sequence[int]
    mesh_shape: Sequence[int] | None


def _check_keys(keys: Iterable[object]) -> None:
    for key in keys:
        if not isinstance(key, str):
            raise TypeError(f"a key must be a str, not {key!r}")


class LocalClient:
    """This process's access to one store, from `client()`."""

    def __init__(self, connection: Connection, /) -> None:
        self._connection = connection
        self._client = connection.client
        self._direct = DirectSync(connection)
        self._versions: ShardVersions | None = None
        self._follows_for: float | None = None
        """On an SPMD rank other than 0: the seconds that `shutdown` waits for rank 0."""

    async def put(self, key: str, value: Any) -> None:
        """As the function `put`."""
        await self.put_batch({key: value})

    async def put_batch(self, entries: dict[str, Any]) -> None:
        """As the function `put_batch`."""
        if not (isinstance(entries, dict) and entries):
            raise AssertionError("put_batch takes a dict with at least one entry")
        _check_keys(entries)
        values = {
            key: to_put(value) if isinstance(value, torch.Tensor) else encode(key, value)
            for key, value in entries.items()
        }
        await self._connection.write(self._put, values, current_streams(values.values()))

    def _put(self, values: dict[str, Any], streams: object) -> None:
        shards = {key: value for key, value in values.items() if isinstance(value, DTensor)}
        if shards:
            if self._versions is None or self._versions.world is not dist.group.WORLD:
                self._versions = ShardVersions(self._connection.contact.id)
            self._versions.trim()
            try:
                self._put_shards(shards, self._versions, {}, streams)
            except sw.InvalidArgument:  # Perhaps a later version is complete.
                self._put_shards(shards, self._versions, self._listed(shards), streams)
        whole = {key: value for key, value in values.items() if not isinstance(value, DTensor)}
        self._connection.volume.put_batch(whole, stream=streams)

    def _put_shards(
        self,
        shards: dict[str, DTensor],
        versions: ShardVersions,
        listed: dict[str, sw.KeyInfo],
        streams: object,
    ) -> None:
        """Removes from `shards` those that it has put."""
        batches: dict[int | None, dict[str, DTensor]] = defaultdict(dict)
        for key, shard in shards.items():
            newest = listed[key].version if key in listed else 0
            batches[versions.next(key, shard.device_mesh, newest)][key] = shard
        for version, batch in batches.items():
            if version is not None:
                self._connection.volume.put_batch(batch, version=version, stream=streams)
            for key in batch:
                versions.count(key, shards.pop(key).device_mesh)

    def _listed(self, keys: Iterable[str]) -> dict[str, sw.KeyInfo]:
        """At least those of the keys that can be read, from one look-up."""
        prefix = os.path.commonprefix(list(keys))  # noqa: RUF071 (keys are not paths)
        return {info.key: info for info in self._client.list(prefix) if info.readable}

    async def get(
        self,
        key: str,
        inplace_tensor: torch.Tensor | None = None,
        tensor_slice_spec: TensorSlice | None = None,
    ) -> Any:
        """As the function `get`."""
        spec = tensor_slice_spec
        box = None if spec is None else sw.Slice(spec.offsets, spec.local_shape)
        return (await self._get([sw.Part(key, inplace_tensor, box)]))[key]

    async def get_batch(self, keys: list[str] | dict[str, torch.Tensor | None]) -> dict[str, Any]:
        """As the function `get_batch`."""
        if not keys:
            raise ValueError("get_batch takes at least one key")
        if not isinstance(keys, list | dict):
            raise TypeError(f"get_batch takes a list or a dict, not a {type(keys).__name__}")
        wanted = keys if isinstance(keys, dict) else dict.fromkeys(keys)
        if len(wanted) != len(keys):
            raise ValueError("the keys of get_batch must be unique")
        return await self._get([sw.Part(key, tensor) for key, tensor in wanted.items()])

    async def _get(self, parts: list[sw.Part]) -> dict[str, Any]:
        try:
            return await self._read(parts)
        except sw.KeyNotFound as error:
            raise sw.KeyNotFound(f"{error}; {MAY_HAVE_ENDED}", partial=error.partial) from None

    async def _read(self, parts: list[sw.Part]) -> dict[str, Any]:
        values = {part.key: part.tensor for part in parts}
        _check_keys(values)
        for key, tensor in values.items():
            if not isinstance(tensor, torch.Tensor | None):
                raise TypeError(f"cannot get '{key}' into a {type(tensor).__name__}; give a tensor")
        # New values first, so that a missing one leaves the caller's tensors as they were.
        if new := {part.key: part.slice for part in parts if part.tensor is None}:
            fetched = await self._client.fetch_async(new, framework="torch")
            for key, value in fetched.values.items():
                values[key] = decode(key, value) if isinstance(value, bytes) else value
        if in_place := [part for part in parts if part.tensor is not None]:
            try:
                await self._client.get_batch_async(in_place)
            except sw.InvalidArgument:  # Perhaps a dtype differs.
                await self._get_with_casts(in_place)
        return values

    async def _get_with_casts(self, parts: list[sw.Part]) -> None:
        listed = await asyncio.to_thread(self._listed, [part.key for part in parts])

        def landing(part: sw.Part) -> sw.Part:
            info = listed.get(part.key)
            if info is not None and info.kind == "bytes":
                raise ValueError(f"cannot get '{part.key}' into a tensor: it is not one")
            if info is None or getattr(torch, info.dtype) == part.tensor.dtype:
                return part
            uncast = torch.empty_like(part.tensor, dtype=getattr(torch, info.dtype))
            return sw.Part(part.key, uncast, part.slice)

        landings = list(map(landing, parts))
        await self._client.get_batch_async(landings)
        with torch.no_grad():
            for part, landed in zip(parts, landings, strict=True):
                if landed is not part:
                    part.tensor.copy_(landed.tensor)

    async def exists(self, key: str) -> bool:
        """As the function `exists`."""
        _check_keys([key])
        return await asyncio.to_thread(self._client.exists, key)

    async def keys(self, prefix: str | None = None) -> list[str]:
        """As the function `keys`."""
        infos = await asyncio.to_thread(self._client.list, prefix or "")
        keys = [info.key for info in infos if info.key != self._connection.state_key]
        return [key for key in keys if prefix is None or f"{key}.".startswith(f"{prefix}.")]

    async def delete(self, key: str) -> None:
        """As the function `delete`."""
        _check_keys([key])
        if not await self._connection.write(self._client.delete_key, key):
            raise sw.KeyNotFound(f"there is no key '{key}'")

    async def delete_batch(self, keys: list[str]) -> None:
        """As the function `delete_batch`."""
        if not isinstance(keys, list):
            raise TypeError(f"delete_batch takes a list, not a {type(keys).__name__}")
        _check_keys(keys)
        await self._connection.write(list, map(self._client.delete_key, set(keys)))
