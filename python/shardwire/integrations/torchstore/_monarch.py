"""Tells Monarch's actors where a store is, even those that started before it or on other hosts."""

from typing import Any

from monarch.actor import Actor, endpoint, get_or_spawn_controller

from shardwire.integrations.torchstore._connection import Contact


class _Contacts(Actor):  # type: ignore[misc]
    def __init__(self) -> None:
        self._by_name: dict[str, Contact] = {}

    @endpoint  # type: ignore[untyped-decorator]
    async def announce(self, store_name: str, contact: Contact) -> None:
        self._by_name[store_name] = contact

    @endpoint  # type: ignore[untyped-decorator]
    async def find(self, store_name: str) -> Contact | None:
        return self._by_name.get(store_name)


async def _contacts() -> Any:
    return await get_or_spawn_controller("shardwire_torchstore", _Contacts)


async def announce(store_name: str, contact: Contact) -> None:
    await (await _contacts()).announce.call_one(store_name, contact)


async def find(store_name: str) -> Contact | None:
    contact: Contact | None = await (await _contacts()).find.call_one(store_name)
    return contact


def spans_hosts() -> bool:
    """Whether the program has let Monarch use the network. Monarch 0.1 does not say."""
    try:
        from monarch.config import get_global_config
    except ImportError:
        return False
    return "unix" not in str(get_global_config()["default_transport"]).lower()
