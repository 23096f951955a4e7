"""A Python thread that does the work which the engine's C++ threads would need the GIL for.

It logs their messages, runs their callbacks and frees the tensors that they have released.
"""

import contextlib
import logging
import os
import threading

from shardwire import _native

_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING)

logger = logging.getLogger("shardwire")
logger.addHandler(logging.NullHandler())
# With that variable set, the engine prints to standard error by itself.
if not os.environ.get("SHARDWIRE_LOG"):
    _native.capture_logs()


def deliver_events() -> None:
    """Runs the queued callbacks and logs the queued messages, even if some of them raise."""
    calls, logs = _native.take_events()
    for call in calls:
        try:
            call()
        except Exception:
            logger.exception("delivering an event failed")
    for level, message in logs:
        # A filter or handler has raised, so the error cannot be logged either.
        with contextlib.suppress(Exception):
            logger.log(_LEVELS[level], "%s", message)


class EventThread:
    def __init__(self) -> None:
        self._wakeup_fd = _native.open_wakeup_fd()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="shardwire-events", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._stopping:
            os.read(self._wakeup_fd, 8)  # Unlike eventfd_read, it goes on after a signal.
            deliver_events()

    def stop(self) -> None:
        self._stopping = True
        os.eventfd_write(self._wakeup_fd, 1)
        self._thread.join()
