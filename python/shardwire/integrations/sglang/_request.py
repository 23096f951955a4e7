"""What the `payload` of an update holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import shardwire as sw
from shardwire.integrations._engine import parse

HANDLER = "shardwire"


@dataclass(frozen=True)
class Request:
    """Two requests are equal if one subscription can serve both."""

    registry: str
    name: str = "policy"
    staging_bytes: int | None = None
    transports: list[str] | None = None
    devices: list[str] | None = None
    version: int | None = field(default=None, compare=False)
    timeout: float | None = field(default=None, compare=False)
    ignore: list[str] | None = field(default=None, compare=False)
    verify: bool = field(default=False, compare=False)

    @classmethod
    def parse(cls, payload: Mapping[str, Any]) -> "Request":
        """The client and the pull check the other values."""
        request = parse(cls, payload, "an update")
        ignore = request.ignore or []
        if not isinstance(ignore, list | tuple) or not all(isinstance(n, str) for n in ignore):
            raise sw.InvalidArgument(f"ignore must be a list of strings, not {ignore!r}")
        return request
