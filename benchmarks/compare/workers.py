"""Objects that live in processes of their own."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, Self

REPLY_TIMEOUT = 60.0


class WorkerFailed(Exception):
    pass


def _serve(
    pipe: Connection, log: int, make: Callable[[], object], environment: Mapping[str, str]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(environment)
    try:
        served = make()
        while True:
            method, arguments = pipe.recv()
            pipe.send((True, getattr(served, method)(*arguments)))
    except Exception as error:
        pipe.send((False, "".join(traceback.format_exception_only(error)).strip()))
        signal.pause()


class Worker:
    """A forked child, which shares the parent's arrays. So the parent must never start a thread."""

    def __init__(self, make: Callable[[], object], environment: Mapping[str, str]) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        # Other engines print errors when all is well, so output is shown only with a failure.
        self._log = os.memfd_create("log")
        self._process = context.Process(target=_serve, args=(theirs, self._log, make, environment))
        self._process.start()
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.join()
        os.close(self._log)

    def _failure(self, reason: str) -> WorkerFailed:
        printed = os.pread(self._log, 600, 0).decode(errors="replace").strip()
        return WorkerFailed(f"{reason}; it printed: {printed}" if printed else reason)

    def begin(self, method: str, *arguments: object) -> None:
        try:
            self._pipe.send((method, arguments))
        except OSError:
            raise self._failure("its process died") from None

    def result(self) -> Any:
        if not self._pipe.poll(REPLY_TIMEOUT):
            raise self._failure(f"no answer within {REPLY_TIMEOUT:g} s")
        try:
            succeeded, value = self._pipe.recv()
        except (EOFError, OSError):
            raise self._failure("its process died") from None
        if not succeeded:
            raise self._failure(value)
        return value

    def call(self, method: str, *arguments: object) -> Any:
        self.begin(method, *arguments)
        return self.result()

    def send_signal(self, number: int) -> None:
        assert self._process.pid is not None
        if self._process.is_alive():
            os.kill(self._process.pid, number)
