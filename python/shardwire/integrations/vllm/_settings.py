"""What `init_info`, `model_loader_extra_config` and `update_info` hold."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import shardwire as sw

_Fields = TypeVar("_Fields")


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


def parse(kind: type[_Fields], given: Mapping[str, Any], what: str) -> _Fields:
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    names = [field.name for field in fields]
    if not isinstance(given, Mapping):
        raise sw.InvalidArgument(f"{what} must be a dict, not {type(given).__name__}")
    if unknown := [name for name in given if name not in names]:
        raise sw.InvalidArgument(f"{what} has no {unknown[0]!r}; it takes {', '.join(names)}")
    for field in fields:
        if field.default is dataclasses.MISSING and field.name not in given:
            raise sw.InvalidArgument(f"{what} needs {field.name!r}")
    return kind(**given)
