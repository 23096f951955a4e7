"""A Registry that runs inside this process."""

from shardwire import _native
from shardwire._arguments import optional_text
from shardwire._lifetime import Closeable, close_at_exit
from shardwire._metrics import Metered

# Keeps registries open until they are closed, since their users hold only an address.
_serving: set["Registry"] = set()


class Registry(Closeable, Metered):
    """Says who holds what, and holds no tensor data. It serves until `close` or exit.

    `listen` is HOST:PORT, by default a free port on loopback. Without `token`, it is
    SHARDWIRE_TOKEN or else the user's token file, ~/.config/shardwire/token, made on first use.
    """

    _engine: _native.Registry

    def __init__(self, *, listen: str | None = None, token: str | None = None) -> None:
        listen = optional_text(listen, "listen") or "127.0.0.1:0"
        self._engine = _native.Registry(listen, optional_text(token, "token"))
        close_at_exit(self)
        _serving.add(self)

    @property
    def address(self) -> str:
        """For volumes and clients. A wildcard listener gives an address of this machine."""
        return self._engine.address()

    def close(self) -> None:
        """Stops serving. Closing twice is harmless."""
        _serving.discard(self)
        super().close()
