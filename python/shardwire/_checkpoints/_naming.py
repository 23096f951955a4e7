"""Chooses the names under which a module's tensors are published, or read."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from shardwire._checkpoints._boxes import global_shape_of
from shardwire._checkpoints._conversion import Conversion, convert, renamed
from shardwire._checkpoints._transformers import LiveTypes, is_pretrained, other_rules, trace
from shardwire._errors import InvalidArgument, Unsupported
from shardwire._parts import Part
from shardwire._tensors.wrappers import bare_key, inner_key, root_module


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


PublishedShapes = Mapping[str, tuple[int, ...]]
"""By key, without what wrappers add to it."""


def published_shapes(keys: Mapping[str, Shaped]) -> PublishedShapes:
    return {bare_key(key): tuple(found.shape) for key, found in keys.items()}


def has_checkpoint_names(module: Any) -> bool:
    return is_pretrained(root_module(module)[0])


def _found(conversion: Conversion, published: PublishedShapes) -> set[str]:
    return {
        live_key
        for live_key, saved in conversion.items()
        if all(published.get(bare_key(key)) == shape for key, shape, _ in saved.pieces)
    }


def _is_complete(conversion: Conversion, published: PublishedShapes) -> bool:
    """Whether it finds every live tensor, or uses every key, as a tied model does of a file's."""
    found = _found(conversion, published)
    used = {piece.key for key in found for piece in conversion[key].pieces}
    return len(found) == len(conversion) or len(used) == len(published)


class Naming:
    """Converts the parts of one model again and again. It traces only when their shapes change."""

    def __init__(self) -> None:
        self._traced: tuple[int, LiveTypes] | None = None
        self._published: PublishedShapes | None = None
        self.conversion: Conversion = {}
        """The last one that was used."""
        self.prefix = ""
        """What wrappers put before its keys."""

    def apply(
        self, module: Any, parts: list[Part], published: PublishedShapes | None = None
    ) -> list[Part]:
        """As a source, or else as destinations of what is `published`."""
        model, self.prefix = root_module(module)
        # With peft's layers in it, a model has no checkpoint but that of its adapters.
        if not is_pretrained(model) or any(".base_layer." in part.key for part in parts):
            self._traced, self.conversion = None, {}
            return parts
        live: dict[str, tuple[tuple[int, ...], Any]] = {}
        unwrapped = []
        for part in parts:
            key = inner_key(part.key).removeprefix(self.prefix)
            if (shape := global_shape_of(part)) is None:
                raise InvalidArgument(f"'{part.key}' has a slice, and so needs its global shape")
            live[key] = shape, part.tensor.dtype
            unwrapped.append(part if key == part.key else dataclasses.replace(part, key=key))
        if self._traced != (id(model), live) or self._published is not published:
            self.conversion = (
                trace(model, live) if published is None else _best_for(model, live, published)
            )
            self._traced, self._published = (id(model), live), published
        return convert(unwrapped, self.conversion, writable=published is not None)


def _conversions(model: Any, live: LiveTypes, rules: Any) -> Iterator[Conversion]:
    for each in rules:
        with contextlib.suppress(Unsupported):  # Then no trainer publishes by them.
            yield trace(model, live, each)


def _best_for(model: Any, live: LiveTypes, published: PublishedShapes) -> Conversion:
    """One set of names serves the whole model: a name may mean another tensor in another set."""
    candidates = [
        *_conversions(model, live, [None]),
        {key: renamed(key, key, shape) for key, (shape, _) in live.items()},
    ]
    if not any(_is_complete(each, published) for each in candidates):
        candidates += _conversions(model, live, other_rules(model))
    scored = [(_found(each, published), each) for each in candidates]
    most, best = max(scored, key=lambda pair: len(pair[0]))
    for found, other in scored:
        for key in sorted(found & most) if len(found) == len(most) and other is not best else ():
            if other[key] != best[key]:
                raise InvalidArgument(
                    f"cannot read '{key}': the published names and shapes do not tell whether it "
                    "is in the checkpoint's layout; give state_dict() on both sides"
                )
    return best
