"""The tensors of a torch.nn.Module."""

from __future__ import annotations

import sys
import warnings
from typing import Any, Protocol

from shardwire._parts import ModelPart, list_parts
from shardwire._unwrapping import forget_derived_scale, is_zero3, storage_of, storages_of
from shardwire._views import is_tensor


class Module(Protocol):
    """A torch.nn.Module, named so that type checkers need no torch."""

    def state_dict(self) -> dict[str, Any]: ...


def is_module(value: object) -> bool:
    module = sys.modules.get("torch")
    return module is not None and isinstance(value, module.nn.Module)


def module_parts(module: Any, *, writable: bool = False) -> list[ModelPart]:
    """The tensors of a module's state dict."""
    # This comes first: it is what returns FSDP's parameters to their sharded form.
    state = module.state_dict()
    parameters, buffers, unsaved = [], [], []
    for path, layer in module.named_modules():
        parameters += [each for each in layer._parameters.values() if each is not None]
        for name, buffer in layer._buffers.items():
            if buffer is not None and name in layer._non_persistent_buffers_set:
                unsaved.append(f"{path}.{name}" if path else name)
            buffers.append(buffer)
    if any(map(is_zero3, parameters)):
        state = module.state_dict(keep_vars=True)  # Only the parameters know their partitions.
    for parameter in parameters if writable else ():
        forget_derived_scale(parameter)

    of_parameters, of_buffers = set(map(storage_of, parameters)), set(map(storage_of, buffers))
    parts, unsaved_buffers = [], tuple(unsaved)
    for entry in list_parts(state):
        if not is_tensor(entry.tensor):
            continue  # Extra state.
        others = [each for each in storages_of(entry.tensor) if each not in of_parameters]
        is_buffer = bool(others) and others[0] in of_buffers
        is_copy = bool(others) and not is_buffer and not is_zero3(entry.tensor)
        parts.append(
            ModelPart(
                entry.key,
                entry.tensor,
                snapshot=is_buffer or (is_copy and entry.key.endswith("_extra_state")),
                is_copy=is_copy,
                unsaved_buffers=unsaved_buffers,
            )
        )
    return parts


def warn_of_copies(keys: list[str], effect: str, *, stacklevel: int) -> None:
    if not keys:
        return
    others = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
    warnings.warn(
        f"state_dict() gives copies for {', '.join(keys[:5])}{others}. These will not follow "
        f"the module's memory, so {effect}; give Parts that are views of its parameters",
        stacklevel=stacklevel + 1,
    )
