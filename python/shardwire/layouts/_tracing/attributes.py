"""Puts back the tensors of a model that a loader replaced."""

from typing import Any, NamedTuple

import torch

from shardwire.layouts._tracing.stand_ins import tensors_in

_ABSENT = object()


class Replacement(NamedTuple):
    owner: object
    name: str
    old: list[torch.Tensor]
    new: list[torch.Tensor]


def _tables(owner: object) -> list[dict[str, Any]]:
    attributes = getattr(owner, "__dict__", None)
    if isinstance(owner, torch.nn.Module):
        names = ("_parameters", "_buffers", "_modules")
        return [vars(owner), *(vars(owner)[name] for name in names if name in vars(owner))]
    return [attributes] if isinstance(attributes, dict) else []


def _tensors_of(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.nn.Module):
        return [*value.parameters(), *value.buffers()]
    return tensors_in(value)


class Attributes:
    """Other state that a loader sets stays, as it would after a real load."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[object, list[tuple[dict[str, Any], dict[str, Any]]]]] = {}

    def save(self, owner: object) -> None:
        if id(owner) not in self._saved:
            self._saved[id(owner)] = owner, [(table, dict(table)) for table in _tables(owner)]

    def restore(self) -> list[Replacement]:
        changes, restored = [], []
        for owner, tables in self._saved.values():
            for table, saved in tables:
                names = dict.fromkeys([*saved, *table])  # In their old order.
                final = dict(table)
                for name in names:
                    old, new = saved.get(name, _ABSENT), table.get(name, _ABSENT)
                    if old is not new and (_tensors_of(old) or _tensors_of(new)):
                        changes.append(Replacement(owner, name, _tensors_of(old), _tensors_of(new)))
                        final[name] = old
                if changes and changes[-1].owner is owner:
                    kept = [name for name in names if final.get(name, _ABSENT) is not _ABSENT]
                    restored.append((table, {name: final[name] for name in kept}))
        for table, entries in restored:
            table.clear()
            table.update(entries)
        self._saved = {}
        return changes
