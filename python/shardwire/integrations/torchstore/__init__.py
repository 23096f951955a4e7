"""torchstore's calls, on shardwire: `import shardwire.integrations.torchstore as ts`.

It needs PyTorch, and neither torchstore nor Monarch. A value stays in the process that put it, and
is gone when that process ends.
"""

import asyncio
import logging
import os
import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch

from shardwire.integrations.torchstore import _state_dicts, _stores, spmd
from shardwire.integrations.torchstore._client import LocalClient, TensorSlice
from shardwire.integrations.torchstore._stores import DEFAULT_NAME
from shardwire.integrations.torchstore._strategies import (
    ControllerStorageVolumes,
    HostStrategy,
    LocalRankStrategy,
    TorchStoreStrategy,
)
from shardwire.integrations.torchstore._values import register_serializer

__all__ = [
    "ControllerStorageVolumes",
    "HostStrategy",
    "LocalClient",
    "LocalRankStrategy",
    "TensorSlice",
    "TorchStoreStrategy",
    "client",
    "delete",
    "delete_batch",
    "exists",
    "get",
    "get_batch",
    "get_state_dict",
    "init_logging",
    "initialize",
    "initialize_spmd",
    "keys",
    "put",
    "put_batch",
    "put_state_dict",
    "register_serializer",
    "reset_client",
    "shutdown",
    "spmd",
]

_SHUTDOWN_SECONDS = 120.0

initialize_spmd = spmd.initialize
"""The same as `spmd.initialize`."""


async def initialize(
    num_storage_volumes: int = 1,
    strategy: TorchStoreStrategy | None = None,
    store_name: str = DEFAULT_NAME,
    mesh: object = None,
    *,
    listen: str | None = None,
) -> None:
    """Starts a store, whose registry runs in this process until `shutdown`.

    Processes that this one starts later find it by its name, and so do all of Monarch's actors.
    `num_storage_volumes`, `strategy` and `mesh` have no effect. `listen` is HOST:PORT. By default
    that is a free port on loopback, or on every IPv4 interface if Monarch uses the network.
    """
    if num_storage_volumes != 1 and strategy is None:
        raise RuntimeError("more than one storage volume needs a strategy")
    if _stores.uses_monarch():
        await _stores.start_for_monarch(store_name, listen)
    else:
        await asyncio.to_thread(_stores.start, store_name, listen)


async def shutdown(store_name: str = DEFAULT_NAME) -> None:
    """Ends the store, and frees its values in every process. Without a store, it does nothing.

    In an SPMD job only rank 0 ends it, and the other ranks wait for that.
    """
    try:
        local = await _stores.find(store_name)
    except RuntimeError:
        _stores.forget(store_name)
        return
    connection = local._connection
    if local._follows_for is None:
        await asyncio.to_thread(connection.request_end)
    seconds = local._follows_for or _SHUTDOWN_SECONDS
    ended = await asyncio.to_thread(connection.ended.wait, seconds)
    connection.close()
    _stores.forget(store_name)
    if not ended:
        raise RuntimeError(f"the owner of '{store_name}' did not shut it down in {seconds:g} s")


async def client(store_name: str = DEFAULT_NAME) -> LocalClient:
    """Joins the store if need be. Raises RuntimeError if there is none, as every call does."""
    return await _stores.find(store_name)


def reset_client(store_name: str = DEFAULT_NAME) -> None:
    """Drops the client of a store that has ended. The next call would do that too."""
    _stores.drop_if_ended(store_name)


def init_logging() -> None:
    """Logs to standard output from the level TORCHSTORE_LOG_LEVEL, unless logging is set up."""
    level = os.environ.get("TORCHSTORE_LOG_LEVEL", "INFO").upper()
    logging.basicConfig(stream=sys.stdout, level=level)


async def put(key: str, value: Any, store_name: str = DEFAULT_NAME) -> None:
    """Stores a copy of a tensor, of this rank's shard of a DTensor, or of a plain value.

    A DTensor can be read once its shards cover it, so its ranks must all make the same puts. Other
    objects raise TypeError, unless `register_serializer` has covered them.
    """
    await (await client(store_name)).put(key, value)


async def put_batch(entries: dict[str, Any], store_name: str = DEFAULT_NAME) -> None:
    """`put` for several keys at once."""
    await (await client(store_name)).put_batch(entries)


async def get(
    key: str,
    inplace_tensor: torch.Tensor | None = None,
    tensor_slice_spec: TensorSlice | None = None,
    store_name: str = DEFAULT_NAME,
) -> Any:
    """The value, or a slice of it. Raises KeyError if it is missing, or lacks a shard.

    It fills and returns `inplace_tensor`, casting if need be. A DTensor gets its own shard, and
    takes no slice. A new tensor is on the CPU.
    """
    return await (await client(store_name)).get(key, inplace_tensor, tensor_slice_spec)


async def get_batch(
    keys: list[str] | dict[str, torch.Tensor | None], store_name: str = DEFAULT_NAME
) -> dict[str, Any]:
    """`get` for a list of keys, or a dict from key to a tensor to fill or None.

    If a key is missing, it raises KeyError and fills nothing.
    """
    return await (await client(store_name)).get_batch(keys)


async def exists(key: str, store_name: str = DEFAULT_NAME) -> bool:
    """Whether the key can be read."""
    return await (await client(store_name)).exists(key)


async def keys(prefix: str | None = None, *, store_name: str = DEFAULT_NAME) -> list[str]:
    """All keys, or `prefix` itself and those that go on with a dot. Incomplete keys count."""
    return await (await client(store_name)).keys(prefix)


async def delete(key: str, *, store_name: str = DEFAULT_NAME) -> None:
    """Frees a key in every process. Raises KeyError if there is none."""
    await (await client(store_name)).delete(key)


async def delete_batch(keys: list[str], *, store_name: str = DEFAULT_NAME) -> None:
    """`delete` for several keys, of which any may be missing."""
    await (await client(store_name)).delete_batch(keys)


async def put_state_dict(
    state_dict: Mapping[Any, Any] | None,
    key: str,
    store_name: str = DEFAULT_NAME,
    direct_rdma: bool = False,
    transfer_dtype: torch.dtype | None = None,
    preserve_dtype_keys: Collection[str] = frozenset(),
) -> None:
    """Stores a nested dict of tensors, DTensors and plain values, each as "KEY/its.path".

    `transfer_dtype` casts floating tensors, except those whose paths are in `preserve_dtype_keys`.

    With `direct_rdma=True` nothing is copied, and the dict holds only tensors. Every rank of the
    job calls this after each change of them, and after the first time may pass None.
    """
    local = await client(store_name)
    if direct_rdma:
        leaves = None if state_dict is None else _state_dicts.flatten(state_dict)[0]
        await local._direct.put(key, leaves, transfer_dtype, preserve_dtype_keys)
    elif state_dict is None:
        raise TypeError("put_state_dict needs a state dict, unless direct_rdma=True")
    else:
        await _state_dicts.put(local, key, state_dict, transfer_dtype, preserve_dtype_keys)


async def get_state_dict(
    key: str,
    user_state_dict: Mapping[Any, Any] | None = None,
    strict: bool = True,
    store_name: str = DEFAULT_NAME,
    direct_rdma: bool = False,
) -> Any:
    """The state dict that was put. Raises RuntimeError if there is none.

    The tensors of `user_state_dict` are filled in place, and are part of the result. Its other
    values do not change. With `strict`, it must have the same entries, or AssertionError is raised.

    With `direct_rdma=True` it fills and returns `user_state_dict`, all from one step, and raises
    KeyError if there is none.
    """
    local = await client(store_name)
    if not direct_rdma:
        return await _state_dicts.get(local, key, user_state_dict, strict)
    if user_state_dict is None:
        raise AssertionError("direct_rdma=True needs a user_state_dict to fill")
    await local._direct.get(key, _state_dicts.flatten(user_state_dict)[0], strict)
    return user_state_dict
