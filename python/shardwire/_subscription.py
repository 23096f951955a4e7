"""The inference worker's side of a weight sync."""

from typing import Any, Literal, get_args

from shardwire import _native
from shardwire._arguments import flag, optional_version, seconds
from shardwire._errors import InvalidArgument
from shardwire._group import all_gather_over
from shardwire._handle import Handle
from shardwire._hooks import PullHooks
from shardwire._lifetime import Closeable, close_with
from shardwire._providers import Provider
from shardwire._results import Report, report_from
from shardwire._tensors.cuda import native_streams

StageMemory = Literal["device", "host", "pinned"]


def _options(
    min_version: int | None,
    version: int | None,
    newer: bool,
    group: Any,
    stream: object,
    verify: bool,
    timeout: float | None,
    whole: bool,
    memory: StageMemory = "device",
) -> tuple[_native.PullOptions, int]:
    all_gather = None if group is None else all_gather_over(group)
    try:
        if not isinstance(memory, str) or memory not in get_args(StageMemory):
            raise InvalidArgument(f"memory must be 'device', 'host' or 'pinned', not {memory!r}")
        options = _native.PullOptions(
            optional_version(min_version),
            optional_version(version),
            flag(newer, "newer"),
            all_gather,
            seconds(timeout),
            native_streams(stream),
            flag(verify, "verify"),
            flag(whole, "whole"),
        )
    except Exception:
        if all_gather is not None:
            _native.abstain(all_gather)  # The other ranks are waiting for this one.
        raise
    return options, get_args(StageMemory).index(memory)


class Subscription(Closeable):
    """Destinations bound to a shared model, from `Client.subscribe`: planned once, pulled often."""

    _engine: _native.Subscription

    def __init__(
        self,
        native: _native.Subscription,
        client: Closeable,
        provider: Provider,
        hooks: PullHooks,
        /,
    ) -> None:
        self._engine = native
        self._client = client
        self._provider: Provider | None = provider
        self._hooks: PullHooks | None = hooks
        close_with(client, self)

    def pull(
        self,
        *,
        min_version: int | None = None,
        version: int | None = None,
        newer: bool = False,
        group: Any = None,
        stream: object = None,
        verify: bool = False,
        timeout: float | None = None,
        whole: bool = False,
    ) -> Report:
        """Fills the destinations with one version: by default, the newest that is complete.

        `newer` waits for one that they do not hold: a higher version, or any of a new run. With
        `timeout=0` it reads a version that is ready, and waits for no other.

        With `group`, a torch.distributed process group, every rank of it must call. They take the
        same version, and succeed or fail together. A pull into a GPU first waits for `stream`, by
        default torch's current one. `verify` compares the bytes received with owners' digests.
        `whole` reads every byte, even those that the destinations hold already.
        """
        options, _ = _options(min_version, version, newer, group, stream, verify, timeout, whole)
        return self._finish(self._engine.pull(options))

    def pull_async(
        self,
        *,
        min_version: int | None = None,
        version: int | None = None,
        newer: bool = False,
        group: Any = None,
        stream: object = None,
        verify: bool = False,
        timeout: float | None = None,
        whole: bool = False,
    ) -> Handle[Report]:
        """`pull` in the background. Until it ends, `group` must carry no other collective."""
        options, _ = _options(min_version, version, newer, group, stream, verify, timeout, whole)
        handle = Handle(self._engine.pull_async(options), self._finish, self, self._finish_if_ended)
        if self._provider is not None:
            self._provider.watcher.add_pull(handle)
        return handle

    def stage(
        self,
        *,
        min_version: int | None = None,
        version: int | None = None,
        newer: bool = False,
        group: Any = None,
        verify: bool = False,
        timeout: float | None = None,
        whole: bool = False,
        memory: StageMemory = "device",
    ) -> Report:
        """Like `pull`, but into a copy, which `commit` makes live. The model may go on serving.

        `memory` says where the copy is kept: on each destination's "device", on the "host", or in
        "pinned" host memory. The subscription keeps it for the next `stage`.
        """
        options = _options(min_version, version, newer, group, None, verify, timeout, whole, memory)
        return self._staged_report(self._engine.stage(*options))

    def stage_async(
        self,
        *,
        min_version: int | None = None,
        version: int | None = None,
        newer: bool = False,
        group: Any = None,
        verify: bool = False,
        timeout: float | None = None,
        whole: bool = False,
        memory: StageMemory = "device",
    ) -> Handle[Report]:
        """`stage` in the background. Until it ends, `group` must carry no other collective."""
        options = _options(min_version, version, newer, group, None, verify, timeout, whole, memory)
        handle = Handle(self._engine.stage_async(*options), self._staged_report, self)
        if self._provider is not None:
            self._provider.watcher.add_pull(handle)
        return handle

    def commit(self, *, stream: object = None) -> int:
        """Copies the staged version to the destinations, and returns its number.

        It involves no other process. On a GPU it first waits for `stream`, as `pull` does.
        """
        version = self._engine.commit(native_streams(stream))
        if self._provider is not None:
            self._provider.finish_pull()
        return version

    @property
    def staged_version(self) -> int | None:
        """The version that `commit` would write, if any."""
        return self._engine.staged_version()

    def _staged_report(self, fields: dict[str, Any]) -> Report:
        unrestored = () if self._provider is None else self._provider.unsaved_buffers
        return report_from({**fields, "unrestored_buffers": unrestored})

    def _finish_if_ended(self) -> None:
        """Finishes a background pull on the caller's thread, even if `wait` is never called."""
        if (
            self._provider is not None
            and self._provider.needs_finish_pull
            and self._engine.version() is not None
        ):
            self._provider.finish_pull()

    def _finish(self, fields: dict[str, Any]) -> Report:
        unrestored = () if self._provider is None else self._provider.finish_pull()
        return report_from({**fields, "unrestored_buffers": unrestored})

    def available(self, *, timeout: float | None = None) -> int | None:
        """The newest version that all trainers have published, if any. It waits for none."""
        return self._engine.available(seconds(timeout))

    @property
    def version(self) -> int | None:
        """The version in the destinations. None from a pull's first write until its success."""
        version = self._engine.version()
        self._finish_if_ended()
        return version

    def retract(self) -> None:
        """Stops resharing until the next pull. The destinations may then be changed."""
        self._engine.retract()

    def release(self) -> None:
        """Cancels pulls and stages, stops resharing, and lets go of the model's memory.

        Call it before a sleep. It then holds no version, and the next pull binds again.
        """
        self._finish_if_ended()
        self._engine.release()
        if (provider := self._provider) is not None:
            provider.release()
        _native.release_dropped()

    def explain(self) -> str:
        """The last pull or stage as a table: each source's transport, method and bytes."""
        return self._engine.explain()

    def close(self) -> None:
        """Cancels a pull in progress, and releases the destinations."""
        super().close()

    def _drop_references(self) -> None:
        self._provider = self._hooks = None
