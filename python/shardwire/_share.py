"""The trainer's side of a weight sync."""

import contextlib
import warnings
from contextlib import AbstractContextManager
from typing import NamedTuple

from shardwire import _native
from shardwire._arguments import integer, optional_version, seconds, version_number
from shardwire._errors import Error
from shardwire._lifetime import Closeable, close_with
from shardwire._providers import Provider
from shardwire._retraction import optimizer_steps
from shardwire._tensors.cuda import native_streams


class ShareIdentity(NamedTuple):
    name: str
    rank: int
    world_size: int
    run: str

    def replaces(self, older: "ShareIdentity") -> bool:
        same_job = (self.world_size, self.run) == (older.world_size, older.run)
        return self.name == older.name and (self.rank == older.rank or not same_job)


OpenShares = dict[_native.Share, tuple[ShareIdentity, Provider]]
"""A volume's references to its shares, which keep them on offer if the caller drops its own."""


class Share(Closeable):
    """One rank's part of a model, from `Volume.share`. It lasts until it or its volume closes."""

    _engine: _native.Share

    def __init__(
        self,
        native: _native.Share,
        volume: Closeable,
        open_shares: OpenShares,
        provider: Provider,
        /,
    ) -> None:
        self._engine = native
        self._volume = volume
        self._open_shares = open_shares
        self._provider: Provider | None = provider
        close_with(volume, self)

    def publish(self, version: int, *, stream: object = None) -> None:
        """Offers the parts as `version`, which must rise. Without `copy`, it retracts first.

        For tensors on a GPU it waits for `stream`, by default torch's current one.
        """
        try:
            self._engine.publish(version_number(version), native_streams(stream))
        finally:
            if (provider := self._provider) is not None:
                provider.finish_publish()

    def retract(self) -> None:
        """Returns once no reader can succeed on the live memory, which may then be changed.

        What is served from copies stays readable.
        """
        self._engine.retract()

    def release(self) -> None:
        """Takes every version off offer, and lets go of the model's memory and of all snapshots.

        Call it before offloading. The run goes on, and the next publish binds again.
        """
        self._engine.release()
        if (provider := self._provider) is not None:
            provider.release()
        _native.release_dropped()

    def update(self, version: int, *, stream: object = None) -> AbstractContextManager[None]:
        """For `with`: retracts, and publishes `version` at the end.

        If the body raises, the last version is offered again if the tensors are provably unchanged.
        """
        return _Update(self, version, stream)

    def wait_pulled(
        self, readers: int, *, version: int | None = None, timeout: float | None = None
    ) -> None:
        """Waits until `readers` open subscriptions hold `version` or a later one.

        By default that is the last one published. An earlier one bounds how far they fall behind.
        """
        self._engine.wait_pulled(
            integer(readers, "readers"), optional_version(version), seconds(timeout)
        )

    @property
    def version(self) -> int | None:
        """The newest version on offer."""
        return self._engine.version()

    def close(self) -> None:
        """Withdraws the share. Without `copy`, its readers get `patience` to finish."""
        super().close()

    def _drop_references(self) -> None:
        self._open_shares.pop(self._engine, None)
        self._provider = None


class _Update:
    def __init__(self, share: Share, version: int, stream: object) -> None:
        self._share = share
        self._version = version
        self._stream = stream
        self._entered = False

    def __enter__(self) -> None:
        self._entered = True
        # A wrong version or stream is refused before the old version is gone.
        self._share._engine.check_version(version_number(self._version))
        native_streams(self._stream)
        self._was_offered = self._share.version is not None
        self._steps = optimizer_steps()
        self._share.retract()

    def __exit__(self, raised: type[BaseException] | None, *details: object) -> None:
        if raised is None:
            self._share.publish(self._version, stream=self._stream)
        elif self._was_offered and self._steps == optimizer_steps():
            # An error here must not hide the one that the body raised.
            with contextlib.suppress(Error):
                self._share._engine.restore(native_streams(self._stream))

    def __del__(self) -> None:
        if not self._entered:
            message = "update() does nothing outside a `with`; publish() acts at once"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
