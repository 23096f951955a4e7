"""Destinations that are chosen from what is published, as an engine's own loader chooses them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shardwire import _native
from shardwire._arguments import Shape
from shardwire._errors import InvalidArgument
from shardwire._parts import Parts
from shardwire._providers import Provider, provider_for


@dataclass(frozen=True)
class TensorType:
    """The element type and global shape of a published key."""

    dtype: str
    """PyTorch's name, such as "bfloat16"."""
    shape: Shape


@dataclass(frozen=True)
class ForKeys:
    """For `subscribe`: `choose` gets the type of each published key, and returns the destinations.

    A pull calls it at first, after `release`, and whenever a run has other keys, types or shapes.
    """

    choose: Callable[[Mapping[str, TensorType]], Parts]

    def __post_init__(self) -> None:
        if not callable(self.choose):
            raise InvalidArgument(f"ForKeys takes a function, not {type(self.choose).__name__}")


def key_types_from(listed: Iterable[tuple[str, str, Shape]]) -> dict[str, TensorType]:
    return {key: TensorType(dtype, shape) for key, dtype, shape in listed}


class ForKeysProvider(Provider):
    """Hands each call on to a provider of the parts that were last chosen."""

    def __init__(self, parts: ForKeys, *, served: bool) -> None:
        self._chosen: Provider | None = None
        super().__init__(writable=True, served=served)
        self.needs_keys = True
        self._choose = parts.choose

    def set_keys(self, keys: Mapping[str, Any]) -> None:
        self._chosen = None
        with self.watcher.in_provider():
            parts = self._choose(keys)
        chosen = provider_for(parts, writable=True, served=self._served)
        if chosen.needs_keys:
            chosen.set_keys(keys)
        self._chosen = chosen

    def provide(self) -> list[_native.Part]:
        if self._chosen is None:
            return []
        native = self._chosen.provide()
        self.watcher.set_destinations(self._chosen._parts)
        return native

    def has_changed(self) -> bool:
        return self._chosen is not None and self._chosen.has_changed()

    def begin_write(self) -> bool:
        self.needs_finish_pull = True
        return self._chosen is None or self._chosen.begin_write()

    def release(self) -> None:
        super().release()
        self._chosen = None

    def finish_pull(self) -> tuple[str, ...]:
        self.needs_finish_pull = False
        return () if self._chosen is None else self._chosen.finish_pull()
