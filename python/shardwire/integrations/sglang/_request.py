"""What the `payload` of an update holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import shardwire as sw
from shardwire.integrations._engine import parse
from shardwire.integrations._stage import Memory, check_action

HANDLER = "shardwire"
_BACKGROUND_ACTIONS = ("stage", "status", "cancel")


def is_in_background(message: Any) -> bool:
    """Whether this request of SGLang's is one of ours that leaves the weights alone."""
    is_ours = getattr(message, "handler", None) == HANDLER
    return is_ours and message.payload.get("action") in _BACKGROUND_ACTIONS


@dataclass(frozen=True)
class Request:
    """Two requests are equal if one subscription can serve both."""

    registry: str | None = None
    name: str = "policy"
    staging_bytes: int | None = None
    transports: list[str] | None = None
    devices: list[str] | None = None
    version: int | None = field(default=None, compare=False)
    timeout: float | None = field(default=None, compare=False)
    ignore: list[str] | None = field(default=None, compare=False)
    verify: bool = field(default=False, compare=False)
    action: str = field(default="pull", compare=False)
    memory: Memory | None = field(default=None, compare=False)

    @classmethod
    def parse(cls, payload: Mapping[str, Any]) -> "Request":
        """The client and the pull check the other values."""
        request = parse(cls, payload, "an update")
        check_action(request.action, ("pull", "commit", *_BACKGROUND_ACTIONS), request.memory)
        if request.action in ("pull", "stage") and request.registry is None:
            raise sw.InvalidArgument("an update needs 'registry'")
        ignore = request.ignore or []
        if not isinstance(ignore, list | tuple) or not all(isinstance(n, str) for n in ignore):
            raise sw.InvalidArgument(f"ignore must be a list of strings, not {ignore!r}")
        return request
