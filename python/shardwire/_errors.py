"""The errors that shardwire raises."""


class Error(Exception):
    """The base of every error. Raised itself when the system or a device refuses something."""

    partial: bool
    """Whether the destination may have been written to. It never changes afterwards."""

    def __init__(self, message: str, *, partial: bool = False) -> None:
        super().__init__(message)
        self.partial = partial

    def __str__(self) -> str:
        # KeyError would put the message in quotes.
        return str(self.args[0])


class InvalidArgument(Error, ValueError):
    """An argument is wrong, or the object is closed."""


class KeyNotFound(Error, KeyError):
    """No volume has the key."""


class Incomplete(Error, KeyError):
    """The key exists, but its shards leave a gap."""


class Timeout(Error, TimeoutError):
    """The deadline passed."""


class PeerLost(Error, ConnectionError):
    """A volume or the registry cannot be reached."""


class VersionRevoked(Error):
    """The owner revoked the version before the read had finished."""


class VerifyFailed(Error):
    """The bytes are not those that were published."""


class AuthFailed(Error):
    """The peer has another token."""


class Unsupported(Error):
    """This release or this machine cannot do what was asked."""


class LimitExceeded(Error):
    """A limit of shardwire or of the system was reached."""


class Cancelled(Error):
    """The call was cancelled, or its object was closed while it ran."""


_BY_CODE = {kind.__name__: kind for kind in Error.__subclasses__()}


def from_engine(code: str, message: str, partial: bool) -> Error:
    """The exception for a C++ error code. The native module calls this."""
    return _BY_CODE.get(code, Error)(message, partial=partial)
