"""The caller's functions that run within a pull."""

from collections.abc import Callable, Iterable
from typing import Any

from shardwire import _native
from shardwire._arguments import Shape
from shardwire._errors import InvalidArgument
from shardwire._for_keys import key_types_from
from shardwire._providers import Provider
from shardwire._tensors.frameworks import wrapper_for

Load = Callable[[list[tuple[str, Any]]], object]
BeforeWrite = Callable[[tuple[str, ...]], object]


class PullHooks:
    """The subscription owns this, and the engine holds its methods weakly."""

    def __init__(
        self, provider: Provider, load: Load | None, before_write: BeforeWrite | None
    ) -> None:
        for name, function in (("load", load), ("before_write", before_write)):
            if function is not None and not callable(function):
                raise InvalidArgument(f"{name} must be a function, not {type(function).__name__}")
        self._provider, self._load, self._before_write = provider, load, before_write

    def on_keys(self, listed: Iterable[tuple[str, str, Shape]]) -> None:
        self._provider.set_keys(key_types_from(listed))

    def on_agreed(self, unread_keys: tuple[str, ...]) -> None:
        assert self._before_write is not None
        with self._provider.watcher.in_provider():
            self._before_write(unread_keys)

    def load(self, group: list[tuple[str, _native.Memory]]) -> None:
        assert self._load is not None
        wrap = wrapper_for(None)
        with self._provider.watcher.in_provider():
            self._load([(key, wrap(memory)) for key, memory in group])
