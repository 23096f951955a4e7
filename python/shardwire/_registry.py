"""The embedded directory."""

from shardwire import _native
from shardwire._lifetime import Closeable, close_at_exit


class Registry(Closeable):
    """Says who holds what, and holds no tensor data. It serves until closed or dropped.

    `listen` is HOST:PORT, by default a free port on loopback. Without `token`, it is
    SHARDWIRE_TOKEN or else the user's token file.
    """

    _engine: _native.Registry

    def __init__(self, *, listen: str | None = None, token: str | None = None) -> None:
        self._engine = _native.Registry(listen or "127.0.0.1:0", token or "")
        close_at_exit(self)

    @property
    def address(self) -> str:
        """What volumes and clients dial. A wildcard listener gives an address of this machine."""
        return self._engine.address()
