"""One process's volume and client in a store, and how all processes leave it together.

A reserved key has the store's state as its version. Any process may raise that to `_ENDING`. The
owner, which runs the registry, then raises it to `_ENDED`, and waits for the others to disconnect.
"""

import asyncio
import contextlib
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import shardwire as sw

_Result = TypeVar("_Result")

_OPEN, _ENDING, _ENDED = 1, 2, 3
_JOINING_SECONDS = 30.0
_LEAVING_SECONDS = 5.0


class Contact(NamedTuple):
    """What a process needs to join a store."""

    id: str
    address: str
    token: str | None
    """None if each process has it already."""


class Connection:
    def __init__(self, contact: Contact, registry: sw.Registry | None = None) -> None:
        self.contact = contact
        self.state_key = f"shardwire.torchstore.{contact.id}"
        self.ended = threading.Event()
        self._registry = registry
        self._volume: sw.Volume | None = None
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1, "shardwire-torchstore-put")
        self.client = sw.Client(contact.address, token=contact.token)
        if registry is not None:
            self._announce(_OPEN)
        elif self.client.info(self.state_key, timeout=_JOINING_SECONDS).version != _OPEN:
            raise sw.PeerLost("the store is shutting down")
        threading.Thread(target=self._watch, name="shardwire-torchstore", daemon=True).start()

    @classmethod
    def to_new_store(cls, *, listen: str | None, token: str | None) -> "Connection":
        registry = sw.Registry(listen=listen, token=token)
        return cls(Contact(secrets.token_hex(8), registry.address, token), registry)

    @property
    def volume(self) -> sw.Volume:
        """Made on first use, so that a process that only reads does not listen."""
        with self._lock:
            if self.ended.is_set():
                raise RuntimeError("the store has been shut down")
            if self._volume is None:
                self._volume = sw.Volume(self.contact.address, token=self.contact.token)
            return self._volume

    async def write(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """Runs a blocking call beside the event loop, after those that were made before it."""
        return await asyncio.wrap_future(self._writer.submit(function, *arguments))

    def request_end(self) -> None:
        # Another process may have been first.
        with contextlib.suppress(sw.InvalidArgument, sw.Cancelled, sw.PeerLost, RuntimeError):
            self._announce(_ENDING)

    def end_if_owner(self) -> None:
        if self._registry is not None:
            self.request_end()
            self.ended.wait(2 * _LEAVING_SECONDS)

    def _announce(self, state: int) -> None:
        self.volume.put(self.state_key, b"", version=state)

    def _await_state(self, state: int) -> None:
        while True:
            try:
                self.client.wait(self.state_key, min_version=state)
                return
            except (sw.Timeout, sw.PeerLost):
                time.sleep(0.1)

    def _watch(self) -> None:
        with contextlib.suppress(sw.Cancelled, sw.InvalidArgument):  # The process is exiting.
            self._await_state(_ENDED if self._registry is None else _ENDING)
            self.client.close()
            if self._registry is not None:
                self._announce(_ENDED)
                deadline = time.monotonic() + _LEAVING_SECONDS
                while self._registry.counters()["sessions"] > 1 and time.monotonic() < deadline:
                    time.sleep(0.01)
            self.close()

    def close(self) -> None:
        with self._lock:
            for resource in (self.client, self._volume, self._registry):
                if resource is not None:
                    resource.close()
            self._writer.shutdown(wait=False)
            self.ended.set()
