"""A process on one of the hosts. It holds one object, and calls the methods that it is told to."""

import asyncio
import contextlib
import faulthandler
import math
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import shardwire as sw

HANG_LIMIT = 90
LONGEST_MESSAGE = 1 << 16


class Gone(Exception):
    """The run itself has ended the process."""


class Broken(Exception):
    """The process has crashed or hangs, so the run cannot go on."""


@dataclass
class Outcome:
    began: float
    ended: float = 0
    starved: float = 0
    """The seconds for which the calling thread could have run, but had no processor."""
    value: object = None
    error: sw.Error | None = None
    complaint: str = ""
    """What the process found wrong with its data."""


def _seconds_starved():
    with contextlib.suppress(FileNotFoundError):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0


def _attempt(method, arguments):
    starved = _seconds_starved()
    outcome = Outcome(time.monotonic())
    try:
        outcome.value = method(*arguments)
    except sw.Error as error:
        outcome.error = error
    except AssertionError as complaint:
        outcome.complaint = str(complaint)
    outcome.ended = time.monotonic()
    outcome.starved = _seconds_starved() - starved
    return outcome


def _serve(channel, make):
    faulthandler.enable()
    with contextlib.closing(make()) as role:
        while True:
            method, arguments = pickle.loads(channel.recv(LONGEST_MESSAGE))
            if method == "close":
                break
            channel.send(pickle.dumps(_attempt(getattr(role, method), arguments)))
    channel.send(pickle.dumps(Outcome(0)))


def _become(host, channel, output, make):
    try:
        host.enter()
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.closerange(3, channel.fileno())
        os.closerange(channel.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        _serve(channel, make)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(1)


class Child:
    def __init__(self, name, host, make, journal):
        self.name = name
        self.ended = False
        self.busy = asyncio.Event()
        self._turn = asyncio.Lock()
        self._freezes = []
        self._channel, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        reading, writing = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            _become(host, far_end, writing, make)
        far_end.close()
        os.close(writing)
        self._channel.setblocking(False)
        journal.follow(name, reading)

    async def call(self, method, *arguments):
        async with self._turn:
            if self.ended:
                raise Gone
            self.ended = method == "close"
            self.busy.set()
            try:
                reply = await self._exchange(pickle.dumps((method, arguments)))
            except asyncio.TimeoutError:
                # Python then prints where it is.
                os.kill(self._pid, signal.SIGABRT)
                raise Broken(f"{self.name} hangs in {method}{arguments}") from None
            finally:
                self.busy.clear()
        if reply:
            return pickle.loads(reply)
        if self.ended and method != "close":
            raise Gone
        raise Broken(f"{self.name} crashed in {method}{arguments}")

    async def _exchange(self, request):
        with contextlib.suppress(ConnectionError):
            self._channel.send(request)
            reply = asyncio.get_running_loop().sock_recv(self._channel, LONGEST_MESSAGE)
            return await asyncio.wait_for(reply, HANG_LIMIT)
        return b""

    def check_alive(self):
        if os.waitpid(self._pid, os.WNOHANG)[0] != 0:
            raise Broken(f"{self.name} crashed")

    def kill(self, number=signal.SIGKILL):
        self.check_alive()
        self.ended = True
        os.kill(self._pid, number)

    async def reap(self):
        limit = time.monotonic() + HANG_LIMIT
        while os.waitpid(self._pid, os.WNOHANG)[0] == 0:
            if time.monotonic() > limit:
                raise Broken(f"{self.name} does not exit")
            await asyncio.sleep(0.02)
        async with self._turn:
            self._channel.close()

    @contextlib.contextmanager
    def frozen(self):
        freeze = [time.monotonic(), math.inf]
        self._freezes.append(freeze)
        os.kill(self._pid, signal.SIGSTOP)
        yield
        os.kill(self._pid, signal.SIGCONT)
        freeze[1] = time.monotonic()

    def seconds_awake(self, outcome):
        began, ended = outcome.began, outcome.ended
        asleep = sum(max(0, min(ended, last) - max(began, first)) for first, last in self._freezes)
        return ended - began - asleep - outcome.starved

    def count(self, folder):
        """The entries of a folder of the process under /proc, such as "fd" or "task"."""
        return sum(1 for _ in Path(f"/proc/{self._pid}/{folder}").iterdir())
