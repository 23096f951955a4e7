"""What the `payload` of an update holds."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import shardwire as sw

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
        names = [each.name for each in dataclasses.fields(cls)]
        if unknown := [name for name in payload if name not in names]:
            raise sw.InvalidArgument(
                f"an update has no {unknown[0]!r}; it takes {', '.join(names)}"
            )
        if "registry" not in payload:
            raise sw.InvalidArgument("an update needs 'registry'")
        ignore = payload.get("ignore") or []
        if not isinstance(ignore, list | tuple) or not all(isinstance(n, str) for n in ignore):
            raise sw.InvalidArgument(f"ignore must be a list of strings, not {ignore!r}")
        return cls(**payload)
