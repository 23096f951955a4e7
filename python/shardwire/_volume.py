"""The Volume, which offers this process's tensors to other processes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from shardwire import _native
from shardwire._all_reduce import AllReduceMax
from shardwire._arguments import (
    Names,
    checked_key,
    duration,
    flag,
    integer,
    integers,
    optional_text,
    optional_version,
    registry_address,
    seconds,
    text,
    transport_options,
)
from shardwire._errors import InvalidArgument
from shardwire._group import job_identity
from shardwire._lifetime import Closeable, close_at_exit
from shardwire._metrics import Metered
from shardwire._parts import Part, Parts, list_parts, native_parts
from shardwire._providers import Model, provider_for, weak_callback
from shardwire._quantize import BlockFP8, native_settings
from shardwire._retraction import before_moving
from shardwire._share import OpenShares, Share, ShareIdentity
from shardwire._slices import AnySlice
from shardwire._tensors import adoption
from shardwire._tensors.cuda import HOST, device_index, native_streams
from shardwire._tensors.dtypes import dtype_name, is_numpy_dtype
from shardwire._tensors.frameworks import Framework, wrapper_for
from shardwire._tensors.modules import Module, is_module

_Module = TypeVar("_Module", bound=Module)


def _cast_name(dtype: object | None) -> str | None:
    return None if dtype is None else dtype_name(dtype)


def _cast_names(overrides: Mapping[str, object | None] | None) -> dict[str, str | None]:
    if overrides is None:
        return {}
    if not isinstance(overrides, Mapping):
        raise InvalidArgument("dtype_overrides must be a dict from key to dtype or None")
    return {checked_key(key): _cast_name(dtype) for key, dtype in overrides.items()}


class Volume(Closeable, Metered):
    """Owns memory and serves it to clients, until closed or dropped.

    `transports` are from "local", "verbs", "libfabric", "tcp" and "ucx", in order of preference;
    by default, those of the first four that work here, with "libfabric" only on EFA. `devices` are
    RDMA devices, by default all. `listen` is HOST:PORT, by default a free port on an address that
    the registry's users reach. `token` is as for a Registry. `patience` is how long replacing or
    deleting a key that was put in place waits for its readers. `require_gpu_direct` refuses a
    transport that would stage GPU memory on the host.
    """

    _engine: _native.Volume

    def __init__(
        self,
        registry: str,
        *,
        transports: Names = None,
        devices: Names = None,
        listen: str | None = None,
        token: str | None = None,
        staging_bytes: int = _native.DEFAULT_STAGING_BYTES,
        patience: float = _native.DEFAULT_PATIENCE,
        require_gpu_direct: bool = False,
    ) -> None:
        options = transport_options(transports, devices, token, staging_bytes, require_gpu_direct)
        self._engine = _native.Volume(
            registry_address(registry),
            options,
            optional_text(listen, "listen"),
            duration(patience, "patience"),
        )
        self._shares: OpenShares = {}
        close_at_exit(self)

    @property
    def address(self) -> str:
        """HOST:PORT, at which clients reach it."""
        return self._engine.address()

    def put(
        self,
        key: str,
        value: Any,
        *,
        slice: AnySlice | None = None,
        global_shape: Sequence[int] | None = None,
        version: int | None = None,
        copy: bool = True,
        digest: bool = False,
        stream: object = None,
        timeout: float | None = None,
    ) -> None:
        """Stores a tensor, a DTensor's shard, or bytes.

        Without `version`, a whole tensor replaces the newest and a shard is version 0. With
        `copy=False` the memory is served in place, and must not change until the key is deleted, or
        every put of a newer version has returned. For a tensor on a GPU it first waits for
        `stream`, by default torch's current one. `digest=True` takes digests now, so that a reader
        that verifies notices any later change.
        """
        part = Part(key, value, slice, global_shape)
        self.put_batch(
            part, version=version, copy=copy, digest=digest, stream=stream, timeout=timeout
        )

    def put_batch(
        self,
        parts: Parts,
        *,
        version: int | None = None,
        copy: bool = True,
        digest: bool = False,
        stream: object = None,
        timeout: float | None = None,
    ) -> None:
        """Stores Parts, or a dict of values. Checks every one before it publishes any."""
        tensors, values = [], {}
        for part in list_parts(parts):
            if not isinstance(part.tensor, bytes | bytearray | memoryview):
                tensors.append(part)
            elif part.slice is not None or part.global_shape is not None:
                raise InvalidArgument(f"cannot publish '{part.key}': bytes have no slice or shape")
            elif checked_key(part.key) in values:
                raise InvalidArgument(f"the batch has '{part.key}' twice")
            else:
                values[part.key] = bytes(part.tensor)
        sources = native_parts(tensors, writable=False, in_place=not flag(copy, "copy"))
        self._engine.put_batch(
            sources,
            values,
            optional_version(version),
            flag(copy, "copy"),
            seconds(timeout),
            native_streams(stream),
            flag(digest, "digest"),
        )

    def empty(
        self,
        shape: int | Iterable[int],
        dtype: object,
        *,
        framework: Framework | None = None,
        device: object = None,
    ) -> Any:
        """A tensor in volume memory, the fastest source for `share` and for `copy=False`."""
        gpu = device_index(device)
        if framework is None and gpu == HOST and is_numpy_dtype(dtype):
            framework = "numpy"
        wrap = wrapper_for(framework, gpu)
        sizes = integers(shape if isinstance(shape, Iterable) else [shape], "shape")
        return wrap(self._engine.empty(sizes, dtype_name(dtype), gpu))

    def adopt(self, module: _Module, *, device: object = None) -> _Module:
        """Moves a module's parameters and persistent buffers into volume memory, and returns it.

        Each storage moves in place and stays on its device, so views, tied weights, FSDP and
        optimizers follow it. Tensors on the meta device get uninitialised memory on `device`, by
        default the CPU. Call it after whatever gives the module new storage, such as `to`.
        """
        if not is_module(module):
            raise InvalidArgument(
                f"adopt takes a torch.nn.Module, not a {type(module).__name__}; "
                "for a single tensor use Volume.empty"
            )
        adoption.check_adoptable(module)
        # A closed volume or a missing GPU is refused before anything changes.
        place = self.empty(1, "uint8", framework="torch", device=device).device
        adoption.materialise(module, place)
        storages = adoption.movable_storages(module)
        before_moving(storages)
        adoption.move(storages, self._storage)
        return module

    def _storage(self, size: int, device: object) -> Any:
        import torch

        memory = self._engine.empty([size], "uint8", device_index(device))
        return torch.utils.dlpack.from_dlpack(memory.raw()).untyped_storage()

    def share(
        self,
        name: str,
        parts: Model,
        *,
        rank: int = 0,
        world_size: int = 1,
        dtype: object | None = None,
        dtype_overrides: Mapping[str, object | None] | None = None,
        copy: bool = False,
        run: str | None = None,
        patience: float = _native.DEFAULT_PATIENCE,
        digest: bool = False,
        replace: bool = False,
        delta: bool = False,
        max_snapshots: int = _native.DEFAULT_MAX_SNAPSHOTS,
        quantize: BlockFP8 | None = None,
        group: object = None,
    ) -> Share:
        """Registers this rank's part of a model, to be published many times as "name/key".

        A dict or Parts fix the tensors now. A module, or a callable that returns parts, is asked
        for them at each publish. A model of transformers 5 is published under the names that
        `save_pretrained` writes, and its `state_dict()` under the live ones.

        `dtype` casts floating tensors that are not quantised;
        `dtype_overrides` maps keys or shell patterns to another type, or to None for no cast.
        `copy=True` snapshots each version, into two buffers, or up to `max_snapshots` while slow
        readers hold those. With `delta=True`, a worker gets only the elements that have changed.
        Ranks that give the same `run` belong to one run. `patience` is how long an update waits for
        readers before it revokes their version. `digest` is as for `put`.

        `quantize` publishes weights in block FP8. Ranks exchange the maxima of blocks that straddle
        them, over `group` or else their DTensors' mesh. `share` and `publish` are then collective.

        A name whose run is alive is refused, unless every rank of the new one passes `replace`.
        """
        identity = ShareIdentity(
            text(name, "name"),
            integer(rank, "rank"),
            integer(world_size, "world_size"),
            optional_text(run, "run"),
        )
        served = not (flag(copy, "copy") | flag(delta, "delta"))
        if quantize is None and group is not None:
            raise InvalidArgument("group is only for quantize")
        all_reduce = None if quantize is None else AllReduceMax(group, identity.world_size)
        provider = provider_for(
            parts,
            writable=False,
            served=served,
            one_of_many=identity.world_size > 1,
            on_tensors=None if all_reduce is None else all_reduce.find_groups,
        )
        native = self._engine.share(
            identity.name,
            weak_callback(provider.provide),
            weak_callback(provider.has_changed),
            identity.rank,
            identity.world_size,
            _cast_name(dtype),
            provider.published_overrides(_cast_names(dtype_overrides)),
            flag(copy, "copy"),
            identity.run,
            duration(patience, "patience"),
            flag(digest, "digest"),
            flag(replace, "replace"),
            "" if identity.run else job_identity(identity.world_size),
            bool(delta),
            integer(max_snapshots, "max_snapshots"),
            None if quantize is None else native_settings(quantize),
            all_reduce,
        )
        if served:
            provider.watcher.serve(native)
        # A replaced share is dropped, since updates through its successor would not retract it.
        for other, (older, _) in self._shares.copy().items():
            if identity.replaces(older):
                self._shares.pop(other, None)
        self._shares[native] = identity, provider
        return Share(native, self, self._shares, provider)

    def close(self) -> None:
        """Withdraws every key and share, and releases their memory. Closing twice is harmless."""
        super().close()
        self._shares.clear()
