"""The Client, which looks tensors up in the registry and reads them from volumes."""

import builtins
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shardwire import _native
from shardwire._arguments import (
    Method,
    Names,
    checked_key,
    duration,
    flag,
    integer,
    optional_text,
    registry_address,
    seconds,
    text,
    transport_options,
    version_number,
)
from shardwire._errors import InvalidArgument
from shardwire._for_keys import ForKeys, ForKeysProvider
from shardwire._handle import Handle
from shardwire._hooks import BeforeWrite, Load, PullHooks
from shardwire._lifetime import Closeable, close_at_exit
from shardwire._metrics import Metered
from shardwire._parts import Part, Parts, list_parts, native_parts
from shardwire._providers import Model, provider_for, weak_callback
from shardwire._results import Fetched, KeyInfo, Report, key_info_from, report_from
from shardwire._slices import AnySlice, NativeSlice, native_slice
from shardwire._subscription import Subscription
from shardwire._survey import Survey, survey_from
from shardwire._tensors.cuda import device_index, native_streams
from shardwire._tensors.frameworks import Framework, wrapper_for

Keys = Iterable[str] | Mapping[str, AnySlice | None]


def _destinations(parts: Parts) -> list[_native.Part]:
    return native_parts(list_parts(parts), writable=True)


def _destination(key: str, out: Any, slice: AnySlice | None, device: object) -> Part:
    if device is not None:
        raise InvalidArgument("device is for a new tensor; give it or out, not both")
    return Part(key, out, slice)


def _prepare_fetch(
    keys: Keys, framework: Framework | None, gpu: int
) -> tuple[list[tuple[str, NativeSlice]], Callable[[Any], Fetched]]:
    """The native requests, and a function that turns their result into a Fetched."""
    if isinstance(keys, str):
        raise InvalidArgument(f"fetch takes several keys; use get({keys!r})")
    if not isinstance(keys, Iterable):
        raise InvalidArgument(f"keys must be a list or a dict, not {type(keys).__name__}")
    slices = dict(keys) if isinstance(keys, Mapping) else dict.fromkeys(map(checked_key, keys))
    wrap = wrapper_for(framework, gpu)

    def convert(result: Any) -> Fetched:
        memories, report = result
        by_key = dict(zip(slices, memories, strict=True))
        values = {key: wrap(memory) for key, memory in by_key.items()}
        versions = {key: memory.version for key, memory in by_key.items()}
        return Fetched(values=values, versions=versions, report=report_from(report))

    return [(checked_key(key), native_slice(slice)) for key, slice in slices.items()], convert


class Client(Closeable, Metered):
    """Reads slices from volumes.

    `transports`, `devices` and `require_gpu_direct` are as for a Volume. `method` forces how
    strided copies cross the wire. `staging_bytes` caps the memory that reads use besides their
    destinations. A replica takes over from a source that is silent for `failover_after` seconds.
    `listen` is where subscriptions that reshare are served, as for a Volume.
    """

    _engine: _native.Client

    def __init__(
        self,
        registry: str,
        *,
        transports: Names = None,
        devices: Names = None,
        method: Method = "auto",
        token: str | None = None,
        staging_bytes: int = _native.DEFAULT_STAGING_BYTES,
        require_gpu_direct: bool = False,
        failover_after: float = _native.DEFAULT_FAILOVER_AFTER,
        listen: str | None = None,
    ) -> None:
        options = transport_options(transports, devices, token, staging_bytes, require_gpu_direct)
        self._engine = _native.Client(
            registry_address(registry),
            options,
            text(method, "method"),
            duration(failover_after, "failover_after"),
            optional_text(listen, "listen"),
        )
        close_at_exit(self)

    def get(
        self,
        key: str,
        *,
        slice: AnySlice | None = None,
        out: Any = None,
        framework: Framework | None = None,
        device: object = None,
        stream: object = None,
        verify: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Reads a slice, or with none the whole value. Fills and returns `out`, if given.

        A DTensor `out` takes no `slice`: its placements give it. A new tensor is of `framework`,
        by default the first that is installed of "torch", "numpy" and "dlpack", and lies on
        `device`, by default the CPU. A read into a GPU first waits for `stream`, by default torch's
        current one. `verify` compares the bytes received with digests from its owners.
        """
        if out is None:
            wanted = {checked_key(key): slice}
            fetched = self.fetch(
                wanted, framework=framework, device=device, verify=verify, timeout=timeout
            )
            return fetched.values[key]
        self.get_batch(
            _destination(key, out, slice, device), stream=stream, verify=verify, timeout=timeout
        )
        return out

    def get_async(
        self,
        key: str,
        *,
        slice: AnySlice | None = None,
        out: Any = None,
        framework: Framework | None = None,
        device: object = None,
        stream: object = None,
        verify: bool = False,
        timeout: float | None = None,
    ) -> Handle[Any]:
        """`get` in the background."""
        if out is None:
            gpu = device_index(device)
            requests, convert = _prepare_fetch({checked_key(key): slice}, framework, gpu)
            fetching = self._engine.fetch_async(
                requests, gpu, seconds(timeout), flag(verify, "verify")
            )
            return Handle(fetching, lambda result: convert(result).values[key], self)
        destinations = _destinations(_destination(key, out, slice, device))
        filling = self._engine.get_batch_async(
            destinations, seconds(timeout), native_streams(stream), flag(verify, "verify")
        )
        return Handle(filling, lambda _report: out, self)

    def get_batch(
        self,
        parts: Parts,
        *,
        stream: object = None,
        verify: bool = False,
        timeout: float | None = None,
    ) -> Report:
        """Fills Parts, or a dict of tensors and DTensors, at the cost of one look-up."""
        destinations = _destinations(parts)
        report = self._engine.get_batch(
            destinations, seconds(timeout), native_streams(stream), flag(verify, "verify")
        )
        return report_from(report)

    def get_batch_async(
        self,
        parts: Parts,
        *,
        stream: object = None,
        verify: bool = False,
        timeout: float | None = None,
    ) -> Handle[Report]:
        """`get_batch` in the background."""
        destinations = _destinations(parts)
        filling = self._engine.get_batch_async(
            destinations, seconds(timeout), native_streams(stream), flag(verify, "verify")
        )
        return Handle(filling, report_from, self)

    def fetch(
        self,
        keys: Keys,
        *,
        framework: Framework | None = None,
        device: object = None,
        verify: bool = False,
        timeout: float | None = None,
    ) -> Fetched:
        """Reads keys, or a dict from key to slice, into new tensors at the cost of one look-up."""
        gpu = device_index(device)
        requests, convert = _prepare_fetch(keys, framework, gpu)
        return convert(self._engine.fetch(requests, gpu, seconds(timeout), flag(verify, "verify")))

    def fetch_async(
        self,
        keys: Keys,
        *,
        framework: Framework | None = None,
        device: object = None,
        verify: bool = False,
        timeout: float | None = None,
    ) -> Handle[Fetched]:
        """`fetch` in the background."""
        gpu = device_index(device)
        requests, convert = _prepare_fetch(keys, framework, gpu)
        return Handle(
            self._engine.fetch_async(requests, gpu, seconds(timeout), flag(verify, "verify")),
            convert,
            self,
        )

    def subscribe(
        self,
        name: str,
        parts: Model | ForKeys,
        *,
        strict: bool = True,
        reshare: bool = False,
        patience: float = _native.DEFAULT_PATIENCE,
        cast: bool = False,
        load: Load | None = None,
        staging_bytes: int | None = None,
        before_write: BeforeWrite | None = None,
    ) -> Subscription:
        """Binds destinations to the share `name`. It may come before the trainers do.

        A dict or Parts fix the tensors now. A module, or a callable that returns parts, is asked
        for them at each pull. With `strict=False`, a destination that has no source is left
        untouched, and a model may lack some of a layer's tensors.

        With `reshare=True` it reads from other subscriptions that reshare, and serves them in turn
        for as long as the destinations stay as they were pulled. The next pull, `retract` and
        `close` wait at most `patience` seconds for readers.

        With `cast=True` a destination may be of another floating type than its key. `load` gets
        each group of `Staged` keys as (key, tensor) pairs, which are valid only during the call.
        Both go through a buffer of at most `staging_bytes`: by default the client's, or twice the
        largest `Staged` if that is more. `before_write` gets the unread keys in each pull that has
        agreed on a version, on all ranks of a group or none, and may raise to refuse it.
        """
        name, strict = text(name, "name"), flag(strict, "strict")
        provider = (
            ForKeysProvider(parts, served=flag(reshare, "reshare"))
            if isinstance(parts, ForKeys)
            else provider_for(parts, writable=True, served=flag(reshare, "reshare"))
        )
        hooks = PullHooks(provider, load, before_write)
        native = self._engine.subscribe(
            name,
            weak_callback(provider.provide),
            weak_callback(provider.has_changed),
            weak_callback(provider.begin_write),
            strict,
            bool(reshare),
            duration(patience, "patience"),
            flag(cast, "cast"),
            None if load is None else weak_callback(hooks.load),
            None if staging_bytes is None else integer(staging_bytes, "staging_bytes"),
            weak_callback(hooks.on_keys) if provider.needs_keys else None,
            None if before_write is None else weak_callback(hooks.on_agreed),
        )
        if reshare:
            provider.watcher.serve(native)
        return Subscription(native, self, provider, hooks)

    def info(self, key: str, *, timeout: float | None = None) -> KeyInfo:
        """Raises KeyNotFound or Incomplete unless the key can be read."""
        return key_info_from(self._engine.info(checked_key(key), seconds(timeout)))

    def wait(self, key: str, *, min_version: int = 0, timeout: float | None = None) -> KeyInfo:
        """Waits until the key can be read, at `min_version` or later."""
        version = version_number(min_version)
        return key_info_from(self._engine.wait(checked_key(key), seconds(timeout), version))

    def exists(self, key: str, *, timeout: float | None = None) -> bool:
        """Whether the key can be read."""
        return self._engine.exists(checked_key(key), seconds(timeout))

    def keys(self, prefix: str = "", *, timeout: float | None = None) -> builtins.list[str]:
        """The keys that start with `prefix` and can be read, in order."""
        return self._engine.keys(checked_key(prefix), seconds(timeout))

    def num_keys(self, *, timeout: float | None = None) -> int:
        """How many keys can be read."""
        return len(self.keys(timeout=timeout))

    def list(self, prefix: str = "", *, timeout: float | None = None) -> builtins.list[KeyInfo]:
        """Every key that starts with `prefix`, incomplete ones too, in order."""
        found = self._engine.list_keys(checked_key(prefix), seconds(timeout))
        return [key_info_from(fields) for fields in found]

    def survey(
        self, prefix: str = "", *, keys: bool = True, timeout: float | None = None
    ) -> Survey:
        """The models, volumes, readers and keys that `prefix` selects, from one look-up.

        `keys=False` leaves the keys out, which is faster for a large job.
        """
        found = self._engine.survey(checked_key(prefix), flag(keys, "keys"), seconds(timeout))
        return survey_from(found)

    def delete_key(self, key: str, *, timeout: float | None = None) -> bool:
        """Returns once every owner has dropped the key; False if there was none."""
        return self._engine.delete_key(checked_key(key), seconds(timeout))
