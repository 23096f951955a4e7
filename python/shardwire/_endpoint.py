"""The Endpoint, which moves bytes between processes with no registry, keys or versions."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from shardwire import _native
from shardwire._arguments import (
    Method,
    Names,
    duration,
    flag,
    integer,
    integers,
    optional_text,
    seconds,
    text,
    transport_options,
)
from shardwire._errors import InvalidArgument
from shardwire._handle import Handle
from shardwire._lifetime import Closeable, close_at_exit
from shardwire._metrics import Metered
from shardwire._queue import Queue
from shardwire._results import Report, report_from
from shardwire._tensors.cuda import native_streams
from shardwire._tensors.tracking import UNTRACKED
from shardwire._tensors.views import is_tensor, is_torch, view_of

_Triple = tuple[int, int, int]
_Kind = TypeVar("_Kind")


@dataclass(frozen=True)
class StridedCopy:
    """Nested loops around one contiguous run. Every offset, length and stride is in bytes."""

    source_offset: int = 0
    destination_offset: int = 0
    run_length: int = 0
    loops: Sequence[_Triple] = ()
    """(count, source stride, destination stride) for each, outermost first."""


Copies = Iterable[StridedCopy | _Triple] | StridedCopy | None
"""A byte range is (source offset, destination offset, length). None is the whole region."""


class Notification(bytes):
    """A peer's message."""

    sender: str
    """The peer's `Endpoint.address`."""


class Region(Closeable):
    """Registered memory. Once `close` returns, nothing writes to it and no read of it succeeds."""

    _engine: _native.Region

    def __init__(self, native: _native.Region, endpoint: "Endpoint", pinned: bool, /) -> None:
        self._engine = native
        self._endpoint = endpoint
        self._pinned = pinned

    def descriptor(self) -> bytes:
        """What a peer's `import_region` takes. The region then stays open until it is closed."""
        descriptor = self._engine.descriptor()
        self._endpoint._exported.add(self._engine)
        return descriptor

    def close(self) -> None:
        """Closes the batches that use it, and releases the memory. Closing twice is harmless."""
        super().close()
        self._endpoint._exported.discard(self._engine)

    @property
    def size(self) -> int:
        """In bytes."""
        return self._engine.size()

    @property
    def writable(self) -> bool:
        """Whether peers may write to it."""
        return self._engine.writable()

    @property
    def device(self) -> str:
        """Where its memory lies, such as "cpu" or "cuda:0"."""
        return self._engine.device()


class RemoteRegion(Closeable):
    """A peer's region, imported from its descriptor by `Endpoint.import_region`."""

    def __init__(self, native: _native.RemoteRegion, /) -> None:
        self._imported = native
        self._closed = False

    @property
    def size(self) -> int:
        """In bytes."""
        return self._imported.size()

    @property
    def writable(self) -> bool:
        """Whether its owner lets peers write to it."""
        return self._imported.writable()

    @property
    def address(self) -> str:
        """The address of the endpoint that owns it."""
        return self._imported.address()

    def close(self) -> None:
        """Batches that were prepared with it keep working."""
        self._closed = True


class Batch(Closeable):
    """Transfers with one peer, checked and planned once. Its posts run one at a time."""

    _engine: _native.Batch

    def __init__(self, native: _native.Batch, endpoint: "Endpoint", /) -> None:
        self._engine = native
        self._endpoint = endpoint

    def post(
        self, *, notify: bytes | None = None, stream: object = None, timeout: float | None = None
    ) -> Handle[Report]:
        """Starts the transfer. Keep the handle: dropping it cancels the transfer.

        `notify` reaches the peer once all the data has arrived. With local memory that is on a GPU
        or pinned, the transfer first waits for `stream`, by default torch's current one.
        """
        return Handle(self._engine.post(_post_options(notify, stream, timeout)), report_from, self)

    def run(
        self, *, notify: bytes | None = None, stream: object = None, timeout: float | None = None
    ) -> Report:
        """Like `post().wait()`, but on this thread, which is quicker for a small transfer."""
        return report_from(self._engine.run(_post_options(notify, stream, timeout)))


RegionCopies = tuple[Region, RemoteRegion, Copies]


def _bytes(value: bytes, name: str) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise InvalidArgument(f"{name} must be bytes, not {type(value).__name__}")
    return bytes(value)


def _post_options(
    notify: bytes | None, stream: object, timeout: float | None
) -> _native.PostOptions:
    message = None if notify is None else _bytes(notify, "notify")
    return _native.PostOptions(message, seconds(timeout), native_streams(stream))


def _view_and_read_only(memory: Any) -> tuple[_native.View, bool]:
    if is_tensor(memory):
        with contextlib.suppress(InvalidArgument):
            return view_of(memory, writable=True), False
        return view_of(memory, writable=False), True
    try:
        buffer = memoryview(memory).cast("B")
    except TypeError as error:
        raise InvalidArgument(f"memory must be a tensor or a contiguous buffer: {error}") from None
    held = _native.import_dlpack(buffer)
    order = _native.MemoryFormat.CONTIGUOUS
    view = _native.View(
        held["address"], "uint8", [len(buffer)], [1], order, False, False, buffer, UNTRACKED
    )
    return view, buffer.readonly


def _triple(values: Any, name: str) -> _Triple:
    numbers = integers(values, name)
    if len(numbers) != 3:
        raise InvalidArgument(f"{name} has three numbers, not {len(numbers)}")
    return numbers


def _native_copy(copy: StridedCopy | _Triple) -> tuple[int, int, int, list[_Triple]]:
    if not isinstance(copy, StridedCopy):
        return *_triple(copy, "a byte range (source offset, destination offset, length)"), []
    if not isinstance(copy.loops, Iterable):
        raise InvalidArgument(f"loops must be a list, not {copy.loops!r}")
    run = _triple((copy.source_offset, copy.destination_offset, copy.run_length), "a StridedCopy")
    loop_name = "a loop (count, source stride, destination stride)"
    return *run, [_triple(loop, loop_name) for loop in copy.loops]


def _native_group(group: Any) -> tuple[_native.Region, _native.RemoteRegion, list[Any]]:
    match group:
        case (Region() as local, RemoteRegion() as remote, copies):
            pass
        case _:
            raise InvalidArgument("give a Region, a RemoteRegion and copies, or a list of such")
    if remote._closed:
        raise InvalidArgument("the remote region is closed")
    if copies is None:
        if local.size != remote.size:
            raise InvalidArgument(
                f"the regions have {local.size} and {remote.size} bytes, so copies must be given"
            )
        copies = [(0, 0, local.size)]
    listed = copies if isinstance(copies, Iterable) else [copies]
    return local._engine, remote._imported, [_native_copy(copy) for copy in listed]


def _all_of(given: Any, kind: type[_Kind], name: str) -> list[_Kind]:
    listed = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(each, kind) for each in listed):
        raise InvalidArgument(f"{name} must be a {kind.__name__} or a list of them")
    return listed


class Endpoint(Closeable, Metered):
    """Reads and writes the memory of peers whose descriptors reached it by other means.

    `listen` is HOST:PORT, by default a free port on loopback. Peers on other hosts need a routable
    one, both to use its regions and to take its writes. `notification_bytes` bounds the queue of
    notifications. `spin` is for how many seconds a thread polls before it sleeps: one that waits in
    a queue or for notifications, and one that serves a peer's queue. The other arguments are as for
    a Volume.
    """

    _engine: _native.Endpoint

    def __init__(
        self,
        *,
        transports: Names = None,
        devices: Names = None,
        listen: str | None = None,
        token: str | None = None,
        staging_bytes: int = _native.DEFAULT_STAGING_BYTES,
        notification_bytes: int = _native.DEFAULT_NOTIFICATION_BYTES,
        require_gpu_direct: bool = False,
        spin: float = 0,
    ) -> None:
        self._engine = _native.Endpoint(
            transport_options(transports, devices, token, staging_bytes, require_gpu_direct),
            optional_text(listen, "listen") or "127.0.0.1:0",
            integer(notification_bytes, "notification_bytes"),
            duration(spin, "spin"),
        )
        # Keeps regions open once they have a descriptor, since peers hold no reference to them.
        self._exported: set[_native.Region] = set()
        close_at_exit(self)

    @property
    def address(self) -> str:
        """HOST:PORT, at which peers reach it."""
        return self._engine.address()

    def register_memory(self, memory: Any, *, writable: bool = False) -> Region:
        """Registers and holds a contiguous tensor or buffer. `writable` admits peers' writes."""
        view, read_only = _view_and_read_only(memory)
        native = self._engine.register_memory(view, flag(writable, "writable"), read_only)
        return Region(native, self, is_torch(memory) and memory.is_pinned())

    def import_region(self, descriptor: bytes) -> RemoteRegion:
        """Refuses a damaged descriptor. A stale one fails later, when the peer is contacted."""
        return RemoteRegion(self._engine.import_region(_bytes(descriptor, "a descriptor")))

    def prepare_read(
        self,
        local: Region | Iterable[RegionCopies],
        remote: RemoteRegion | None = None,
        copies: Copies = None,
        *,
        method: Method = "auto",
        timeout: float | None = None,
    ) -> Batch:
        """Checks copies from `remote` to `local`, and connects.

        For several regions of one peer, give a list of (local, remote, copies) alone.
        """
        return self._prepare((local, remote, copies), False, method, timeout)

    def prepare_write(
        self,
        local: Region | Iterable[RegionCopies],
        remote: RemoteRegion | None = None,
        copies: Copies = None,
        *,
        method: Method = "auto",
        timeout: float | None = None,
    ) -> Batch:
        """As `prepare_read`, but the source is `local`, and `remote` must be writable."""
        return self._prepare((local, remote, copies), True, method, timeout)

    def _prepare(
        self, given: tuple[Any, Any, Any], write: bool, method: str, timeout: float | None
    ) -> Batch:
        first, remote, copies = given
        is_list = isinstance(first, Iterable) and remote is None and copies is None
        groups = [_native_group(group) for group in (first if is_list else [given])]
        native = self._engine.prepare(groups, write, text(method, "method"), seconds(timeout))
        return Batch(native, self)

    def prepare_queue(
        self,
        local: Region | Iterable[Region],
        remote: RemoteRegion | Iterable[RemoteRegion],
        *,
        depth: int = _native.DEFAULT_QUEUE_DEPTH,
        timeout: float | None = None,
    ) -> Queue:
        """Connects to the one peer that owns `remote`, for posts that each bring their own blocks.

        `depth` is the most posts whose completions are yet to be taken. `timeout` is that of
        connecting, and of each post. Closing a local region closes the queue.
        """
        regions, remotes = _all_of(local, Region, "local"), _all_of(remote, RemoteRegion, "remote")
        if any(each._closed for each in remotes):
            raise InvalidArgument("the remote region is closed")
        if integer(depth, "depth") < 0:
            raise InvalidArgument(f"depth must be 1 or more, not {depth}")
        native = self._engine.prepare_queue(
            [each._engine for each in regions],
            [each._imported for each in remotes],
            integer(depth, "depth"),
            seconds(timeout),
        )
        return Queue(native, self, any(each._pinned or each.device != "cpu" for each in regions))

    def notify(self, address: str, message: bytes, *, timeout: float | None = None) -> None:
        """A notification with no transfer. Returns once it is queued at the endpoint there."""
        self._engine.notify(text(address, "address"), _bytes(message, "message"), seconds(timeout))

    def notifications(self, timeout: float = 0) -> list[Notification]:
        """Takes those that have arrived, oldest first. With none, it waits up to `timeout`."""
        taken = []
        for sender, message in self._engine.notifications(duration(timeout, "timeout")):
            taken.append(Notification(message))
            taken[-1].sender = sender
        return taken

    def fileno(self) -> int:
        """For `select` or an event loop: readable while a notification waits."""
        return self._engine.notification_fd()
