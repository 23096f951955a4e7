"""An Endpoint's Queue, which moves a new list of blocks with each post."""

from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple, SupportsIndex

from shardwire import _native
from shardwire._arguments import duration
from shardwire._errors import Error, InvalidArgument, from_engine
from shardwire._lifetime import Closeable
from shardwire._tensors.cuda import native_streams

Integers = SupportsIndex | Iterable[SupportsIndex]
"""A contiguous array of int64 is read in place. Lists, tensors and other arrays are converted."""

_COLUMNS = ("local_offsets", "remote_offsets", "lengths", "local_regions", "remote_regions")


class Completion(NamedTuple):
    """How a post ended."""

    post: int
    """What `read` or `write` returned."""
    error: Error | None
    """None if it succeeded."""


def _column(given: Any, name: str) -> "array[int]":
    values = given.tolist() if hasattr(given, "tolist") else given
    try:
        if isinstance(values, bytes | bytearray | str | bool):
            raise TypeError(f"it is {type(values).__name__}")
        return array("q", values if isinstance(values, Iterable) else [values])
    except (TypeError, OverflowError) as error:
        raise InvalidArgument(
            f"{name} must be a 64-bit integer or a flat array of them: {error}"
        ) from None


class Queue(Closeable):
    """Moves blocks between regions that `Endpoint.prepare_queue` has prepared.

    A post needs `poll` or `wait` to get on. Completions and notifications come in the order of
    their posts. One thread at a time posts and polls, and any may cancel or close.
    """

    _engine: _native.Queue

    def __init__(self, native: _native.Queue, endpoint: object, gpu_uses_it: bool, /) -> None:
        self._engine = native
        self._endpoint = endpoint
        self._gpu_uses_it = gpu_uses_it

    def read(
        self,
        local_offsets: Integers,
        remote_offsets: Integers,
        lengths: Integers,
        *,
        local_regions: Integers = 0,
        remote_regions: Integers = 0,
        notify: bytes | None = None,
        stream: object = None,
    ) -> int:
        """Starts to read blocks from the peer, and returns the post's number.

        Offsets and lengths are in bytes. `lengths`, and the indices into the queue's regions, have
        an entry for each block or one for all. `notify` and `stream` are as for `Batch.post`.
        """
        columns = local_offsets, remote_offsets, lengths, local_regions, remote_regions
        return self._post(False, columns, notify, stream)

    def write(
        self,
        local_offsets: Integers,
        remote_offsets: Integers,
        lengths: Integers,
        *,
        local_regions: Integers = 0,
        remote_regions: Integers = 0,
        notify: bytes | None = None,
        stream: object = None,
    ) -> int:
        """As `read`, but the blocks go to the peer, whose regions must be writable."""
        columns = local_offsets, remote_offsets, lengths, local_regions, remote_regions
        return self._post(True, columns, notify, stream)

    def _post(
        self, writes: bool, columns: tuple[Any, Any, Any, Any, Any], notify: Any, stream: object
    ) -> int:
        # Asking torch for its streams takes longer than a small post of ordinary memory.
        streams = native_streams(stream) if self._gpu_uses_it or stream is not None else None
        if notify is not None and type(notify) is not bytes:
            if not isinstance(notify, bytes | bytearray | memoryview):
                raise InvalidArgument(f"notify must be bytes, not {type(notify).__name__}")
            notify = bytes(notify)
        try:
            return self._engine.post(writes, *columns, notify, streams)
        except TypeError:
            converted: Any = tuple(map(_column, columns, _COLUMNS))
        return self._engine.post(writes, *converted, notify, streams)  # type: ignore[call-arg]

    def poll(self, timeout: float = 0) -> list[Completion]:
        """Moves what it can, and takes the completion of each post that has ended.

        If posts are in progress and none has ended, it waits up to `timeout`.
        """
        ended = some = self._engine.poll(duration(timeout, "timeout"))
        while len(some) == _native.DEFAULT_QUEUE_DEPTH:  # The most that one call gives.
            some = self._engine.poll(0)
            ended += some
        return [Completion(post, failure and from_engine(*failure)) for post, failure in ended]

    def wait(self) -> None:
        """Takes completions until no post is left. Raises the error of the first that has one."""
        self._engine.wait()

    def fileno(self) -> int:
        """For `select` or an event loop: readable when `poll` has work to do."""
        return self._engine.fd()

    def cancel(self) -> None:
        """Ends all posts in progress, and waits for that. Their completions are then ready."""
        self._engine.cancel()

    @property
    def transport(self) -> str:
        """The one that reaches the peer."""
        return self._engine.transport()
