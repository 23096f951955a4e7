"""What `init_info`, `model_loader_extra_config` and `update_info` hold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import shardwire as sw
from shardwire.integrations._stage import Memory, check_action

BACKGROUND_ACTIONS = ("stage", "cancel")
"""They leave the weights alone."""


@dataclass(frozen=True)
class Settings:
    registry: str
    name: str = "policy"
    draft_name: str | None = None
    ignore: tuple[str, ...] = ()
    reshare: bool = True
    verify: bool = False
    staging_bytes: int | None = None
    transports: tuple[str, ...] | None = None
    devices: tuple[str, ...] | None = None
    listen: str | None = None

    def __post_init__(self) -> None:
        for field in ("ignore", "transports", "devices"):
            value = getattr(self, field)
            names = [value] if isinstance(value, str) else value
            if names is None and field != "ignore":
                continue
            if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
                raise sw.InvalidArgument(f"{field} must be a list of strings, not {value!r}")
            object.__setattr__(self, field, tuple(names))


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter that is published alone."""

    id: int
    """The `lora_int_id` of the requests that use it."""
    config: dict[str, Any]
    """As in adapter_config.json."""
    name: str | None = None
    """Of its share, if that is not the engine's."""


@dataclass(frozen=True)
class Update:
    version: int | None = None
    timeout: float | None = None
    lora: Mapping[str, Any] | None = None
    action: str = "pull"
    memory: Memory | None = None

    def __post_init__(self) -> None:
        check_action(self.action, ("pull", "commit", *BACKGROUND_ACTIONS), self.memory)
        if self.lora is not None and self.action != "pull":
            raise sw.InvalidArgument("an adapter alone cannot be staged; pull it")
