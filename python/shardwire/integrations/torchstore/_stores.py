"""Starts stores, and finds them by name."""

import asyncio
import atexit
import json
import os
import secrets
import sys
import threading

import shardwire as sw
from shardwire.integrations.torchstore._client import LocalClient
from shardwire.integrations.torchstore._connection import Connection, Contact

DEFAULT_NAME = "torchstore"
EVERY_INTERFACE = "0.0.0.0:0"
_VARIABLE = "SHARDWIRE_TORCHSTORE"

_clients: dict[str, LocalClient] = {}
_lock = threading.RLock()


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()
    _clients.clear()


def _end_own_stores() -> None:
    """Or the other processes would wait for the registry to come back."""
    for client in list(_clients.values()):
        client._connection.end_if_owner()


os.register_at_fork(after_in_child=_forget_parent)
atexit.register(_end_own_stores)


def _inherited() -> dict[str, Contact]:
    try:
        listed = json.loads(os.environ.get(_VARIABLE, "{}"))
        return {name: Contact(*fields) for name, fields in listed.items()}
    except (ValueError, TypeError, AttributeError):
        raise ValueError(f"{_VARIABLE} must be as initialize() has set it") from None


def joined(store_name: str) -> LocalClient | None:
    client = _clients.get(store_name)
    return None if client is None or client._connection.ended.is_set() else client


def refuse_twice(store_name: str) -> None:
    if joined(store_name):
        raise RuntimeError(f"the store '{store_name}' is already initialized")


def _keep(store_name: str, connection: Connection) -> LocalClient:
    os.environ[_VARIABLE] = json.dumps(_inherited() | {store_name: connection.contact})
    _clients[store_name] = LocalClient(connection)
    return _clients[store_name]


def start(store_name: str, listen: str | None) -> LocalClient:
    # Other hosts may have other token files. A token of the user's own is never sent.
    needs_token = listen is not None and "SHARDWIRE_TOKEN" not in os.environ
    with _lock:
        refuse_twice(store_name)
        token = secrets.token_hex(32) if needs_token else None
        return _keep(store_name, Connection.to_new_store(listen=listen, token=token))


def join(store_name: str, contact: Contact) -> LocalClient:
    with _lock:
        last = _clients.get(store_name)
        if last and last._connection.contact == contact and not joined(store_name):
            raise sw.PeerLost("its owner has ended it")
        return joined(store_name) or _keep(store_name, Connection(contact))


def uses_monarch() -> bool:
    """An actor's process may have imported only the private package."""
    return not sys.modules.keys().isdisjoint({"monarch.actor", "monarch._src.actor"})


async def start_for_monarch(store_name: str, listen: str | None) -> None:
    from shardwire.integrations.torchstore import _monarch

    await _try_joining(store_name, await _monarch.find(store_name))
    if listen is None and _monarch.spans_hosts():
        listen = EVERY_INTERFACE
    client = await asyncio.to_thread(start, store_name, listen)
    await _monarch.announce(store_name, client._connection.contact)


async def _try_joining(store_name: str, contact: Contact | None) -> LocalClient | sw.Error | None:
    try:
        return None if contact is None else await asyncio.to_thread(join, store_name, contact)
    except (sw.PeerLost, sw.Timeout, sw.KeyNotFound, sw.AuthFailed) as error:
        return error


async def find(store_name: str) -> LocalClient:
    found = joined(store_name) or await _try_joining(store_name, _inherited().get(store_name))
    if not isinstance(found, LocalClient) and uses_monarch():
        from shardwire.integrations.torchstore import _monarch

        found = await _try_joining(store_name, await _monarch.find(store_name)) or found
    if isinstance(found, LocalClient):
        return found
    if found is not None:
        message = f"the store '{store_name}' has been shut down, or is out of reach: {found}"
        raise RuntimeError(message) from found
    raise RuntimeError(
        f"the store '{store_name}' is not initialized; call initialize() before starting this "
        f"process, or give it the variable {_VARIABLE} of the process that did"
    )


def drop_if_ended(store_name: str) -> None:
    if not joined(store_name):
        _clients.pop(store_name, None)


def forget(store_name: str) -> None:
    with _lock:
        if joined(store_name):
            return  # Another thread has started the next one.
        _clients.pop(store_name, None)
        others = {name: contact for name, contact in _inherited().items() if name != store_name}
        os.environ[_VARIABLE] = json.dumps(others)
        if not others:
            del os.environ[_VARIABLE]
