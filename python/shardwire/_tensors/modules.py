"""The tensors of a torch.nn.Module."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Mapping
from typing import Any, Protocol

from shardwire._parts import ModelPart, list_parts
from shardwire._tensors.unwrapping import is_zero3, storage_of, storages_of
from shardwire._tensors.views import is_tensor

_WEIGHT_BUFFERS = (
    "weight",
    "bias",
    "qweight",
    "qzeros",
    "scales",
    "weight_packed",
    "weight_scale_inv",
)
"""Quantised layers keep their weights in buffers. Those are never meant to differ between ranks."""


class Module(Protocol):
    """A torch.nn.Module, named so that type checkers need no torch."""

    def state_dict(self) -> dict[str, Any]: ...


def is_module(value: object) -> bool:
    module = sys.modules.get("torch")
    return module is not None and isinstance(value, module.nn.Module)


def is_weight_buffer(key: str) -> bool:
    return key.rpartition(".")[2] in _WEIGHT_BUFFERS


def _storages_of_attributes(module: Any) -> set[Any]:
    values = (value for layer in module.modules() for value in vars(layer).values())
    return {storage_of(value) for value in values if is_tensor(value)}


def module_parts(
    module: Any, state: Mapping[str, Any], *, writable: bool = False
) -> tuple[list[ModelPart], list[Any]]:
    """The tensors of a module's `state`, and its parameters.

    Call `state_dict()` before this, since that returns FSDP's parameters to their sharded form.
    """
    parameters, buffers, unsaved = [], [], []
    for path, layer in module.named_modules():
        parameters += [each for each in layer._parameters.values() if each is not None]
        for name, buffer in layer._buffers.items():
            if buffer is not None and name in layer._non_persistent_buffers_set:
                unsaved.append(f"{path}.{name}" if path else name)
            buffers.append(buffer)
    if any(map(is_zero3, parameters)):
        state = module.state_dict(keep_vars=True)  # Only the parameters know their partitions.

    of_parameters, of_buffers = set(map(storage_of, parameters)), set(map(storage_of, buffers))
    attributes = functools.cache(lambda: _storages_of_attributes(module))
    found = []
    for entry in list_parts(state):
        if not is_tensor(entry.tensor):
            continue  # Extra state.
        others = [each for each in storages_of(entry.tensor) if each not in of_parameters]
        is_buffer = bool(others) and others[0] in of_buffers
        is_copy = bool(others) and not is_buffer and not is_zero3(entry.tensor)
        if is_copy and entry.key.endswith("_extra_state"):
            if writable and others[0] not in attributes():
                unsaved.append(entry.key)  # Only set_extra_state could take it.
                continue
            is_buffer, is_copy = True, False
        found.append((entry, is_buffer, is_copy))

    unsaved_buffers = tuple(unsaved)
    return [
        ModelPart(
            entry.key,
            entry.tensor,
            snapshot=is_buffer,
            is_copy=is_copy,
            is_weight_buffer=is_buffer and is_weight_buffer(entry.key),
            unsaved_buffers=unsaved_buffers,
        )
        for entry, is_buffer, is_copy in found
    ], parameters


def warn_of_copies(keys: list[str], effect: str, *, stacklevel: int) -> None:
    if not keys:
        return
    others = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
    warnings.warn(
        f"state_dict() gives copies for {', '.join(keys[:5])}{others}. These will not follow "
        f"the module's memory, so {effect}; give Parts that are views of its parameters",
        stacklevel=stacklevel + 1,
    )
