"""A call that runs in the background."""

import contextlib
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from shardwire import _native
from shardwire._arguments import duration
from shardwire._lifetime import Closeable

Result = TypeVar("Result", covariant=True)


class Handle(Closeable, Generic[Result]):
    """Wait on it, await it or cancel it. Closing or dropping it cancels the call.

    The call waits for its CUDA streams only once it runs, so it may wait for later work there too.
    """

    _engine: _native.ReportHandle | _native.FetchHandle

    def __init__(
        self,
        native: _native.ReportHandle | _native.FetchHandle,
        convert: Callable[[Any], Result],
        owner: object,
        on_seen_done: Callable[[], None] | None = None,
        /,
    ) -> None:
        self._engine = native
        self._convert = convert
        self._owner = owner  # Kept alive, since dropping it would cancel the call.
        self._on_seen_done = on_seen_done
        self._results: list[Result] = []

    def wait(self, timeout: float | None = None) -> Result:
        """The call's result, or its error. Past `timeout` it cancels the call and raises Timeout.

        Without one, only the call's own deadline applies.
        """
        limit = None if timeout is None else duration(timeout, "timeout")
        if not self._results:
            self._results.append(self._convert(self._engine.wait(limit)))
        return self._results[0]

    def done(self, timeout: float = 0) -> bool:
        """Whether the call ends within `timeout`. The call goes on either way."""
        ended = self._engine.done(duration(timeout, "timeout"))
        if ended and self._on_seen_done is not None:
            self._on_seen_done()
        return ended

    def fileno(self) -> int:
        """For `select` or an event loop: readable once the call has ended."""
        return self._engine.fd()

    def cancel(self) -> None:
        """Ends the call. Once this returns, the destination no longer changes."""
        self.close()

    def __await__(self) -> Generator[Any, None, Result]:
        import asyncio

        loop = asyncio.get_running_loop()
        ended = asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed meanwhile.
                loop.call_soon_threadsafe(ended.set)

        self._engine.on_done(wake)
        try:
            yield from ended.wait().__await__()
        except asyncio.CancelledError:
            self.cancel()
            raise
        return self.wait()
