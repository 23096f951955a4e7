"""The side that owns memory."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardwire import _native
from shardwire._arguments import (
    Names,
    checked_key,
    integer,
    integers,
    optional_version,
    seconds,
    transport_options,
)
from shardwire._dtypes import dtype_name, is_numpy_dtype
from shardwire._errors import InvalidArgument
from shardwire._frameworks import Framework, wrapper_for
from shardwire._lifetime import Closeable, close_at_exit
from shardwire._parts import Part, Parts, list_parts, native_parts
from shardwire._providers import Model, provider_for, weakly
from shardwire._share import Share
from shardwire._slices import AnySlice


def _cast_name(dtype: object | None) -> str | None:
    return None if dtype is None else dtype_name(dtype)


class Volume(Closeable):
    """Owns memory and serves it to clients, until closed or dropped.

    `transports` are from "local", "verbs" and "tcp", in order of preference, and `devices` are RDMA
    devices; by default, all that work here. `listen` is HOST:PORT, by default a free port on the
    address by which the registry is reached. `patience` is how long replacing or deleting a key
    that was put in place waits for its readers.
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
    ) -> None:
        options = transport_options(transports, devices, token, staging_bytes)
        self._engine = _native.Volume(registry, options, listen or "", patience)
        close_at_exit(self)

    @property
    def address(self) -> str:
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
        timeout: float | None = None,
    ) -> None:
        """Stores a tensor, a DTensor's shard, or bytes.

        Without `version`, a whole tensor replaces the newest and a shard is version 0. With
        `copy=False` the memory is served in place, and must not change until the key is deleted, or
        every put of a newer version has returned.
        """
        part = Part(key, value, slice, global_shape)
        self.put_batch(part, version=version, copy=copy, timeout=timeout)

    def put_batch(
        self,
        parts: Parts,
        *,
        version: int | None = None,
        copy: bool = True,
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
        sources = native_parts(tensors, writable=False)
        self._engine.put_batch(sources, values, optional_version(version), copy, seconds(timeout))

    def empty(
        self, shape: Iterable[int], dtype: object, *, framework: Framework | None = None
    ) -> Any:
        """A tensor in volume memory, the fastest source for `share` and for `copy=False`."""
        wrap = wrapper_for("numpy" if framework is None and is_numpy_dtype(dtype) else framework)
        return wrap(self._engine.empty(integers(shape, "shape"), dtype_name(dtype)))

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
    ) -> Share:
        """Registers this rank's part of a model, to be published many times as "name/key".

        A dict or Parts bind storage. A module, or a callable that returns parts, is looked at again
        on each publish. `dtype` casts floating tensors; `dtype_overrides` maps keys or shell
        patterns to another type, or to None for no cast. `copy=True` snapshots each version into
        one of two buffers. Ranks with the same `run` form one. `patience` is how long an update
        waits for readers before it revokes their version.
        """
        provider = provider_for(parts, writable=False)
        native = self._engine.share(
            name,
            weakly(provider),
            integer(rank, "rank"),
            integer(world_size, "world_size"),
            _cast_name(dtype),
            {key: _cast_name(cast) for key, cast in (dtype_overrides or {}).items()},
            copy,
            run or "",
            patience,
        )
        return Share(native, self, provider)

    def counters(self) -> dict[str, int]:
        """Running totals and current levels, by name."""
        return self._engine.counters()
