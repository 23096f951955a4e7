"""Checks that a model's tensors are unchanged, far faster than converting them for the engine.

A signature equals an earlier one only if the engine would get the same memory in the same form. It
is made of names and addresses, and so keeps no tensor or module alive.
"""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from shardwire import _native
from shardwire._parts import Part
from shardwire._tensors.dtensor import is_dtensor
from shardwire._tensors.fsdp import is_resharding_hook
from shardwire._tensors.tracking import fields_of
from shardwire._tensors.unwrapping import plain_tensor
from shardwire._tensors.views import inherits, is_plain_class, is_tensor

Signature = list[Any]

_MAKE_THE_STATE_DICT = (
    "state_dict",
    "_save_to_state_dict",
    "get_extra_state",
    "_parameters",
    "_buffers",
    "_non_persistent_buffers_set",
    "_modules",
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "__getattribute__",
)
"""A module's class that overrides one of these may put anything in its state dict."""


def _memory_signature(values: list[Any]) -> Signature | None:
    """None if it cannot be told whether one of them has changed."""
    if all(map(is_plain_class, set(map(type, values)))):
        return [fields_of(values)]
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    signature: Signature = []
    plain = []
    for value in values:
        kind: type = type(tensor := plain_tensor(value))
        if is_plain_class(kind):
            plain.append(tensor)
            signature.append(value._spec if is_dtensor(value) else True)
        elif kind is ndarray:
            signature.append((tensor.__array_interface__, tensor.dtype))
        elif is_tensor(tensor) or isinstance(tensor, Mapping | list | tuple | Part):
            return None
        else:
            signature.append(False)  # Extra state.
    return [fields_of(plain), signature]


def _label(part: Part) -> dict[str, Any]:
    shape = part.global_shape
    listed = tuple(shape) if isinstance(shape, Iterable) else shape
    return {**vars(part), "tensor": type(part), "global_shape": listed}


def signature_of(given: Mapping[str, Any] | list[Part]) -> Signature | None:
    """None if the tensors must always count as changed."""
    labels: list[Any]
    if isinstance(given, Mapping):
        labels, values = list(given), list(given.values())
    else:
        labels, values = list(map(_label, given)), [part.tensor for part in given]
    if (memory := _memory_signature(values)) is None:
        return None
    return [type(given), labels, memory, [getattr(v, "requires_grad", None) for v in values]]


def _renaming_hook() -> Any:
    """The hook that takes the prefix of `checkpoint_wrapper` out of the keys."""
    wrappers = sys.modules.get("torch.distributed.algorithms._checkpoint.checkpoint_wrapper")
    return wrappers and wrappers.ActivationWrapper._post_state_dict_hook


def has_plain_state(layer: Any) -> bool:
    """Whether this one module adds just its parameters and buffers to a state dict."""
    hooks = [*layer._state_dict_pre_hooks.values(), *layer._state_dict_hooks.values()]
    is_plain = inherits(type(layer), sys.modules["torch"].nn.Module, _MAKE_THE_STATE_DICT)
    return is_plain and all(hook is _renaming_hook() for hook in hooks)


def partitions_signature(module: Any) -> bytes:
    """ZeRO-3's partitions are not in the state dict."""
    partitions = (getattr(each, "ds_tensor", None) for each in module.parameters())
    return fields_of([each for each in partitions if each is not None])


def module_signature(module: Any) -> Signature | None:
    """None if only a call of `state_dict()` tells what is in it, as with a hook of the caller's.

    Like that call, it returns FSDP's parameters to their sharded form.
    """
    if (found := _native.walk_module(module)) is None:
        return None
    names, tensors, classes, hooks = found
    base = sys.modules["torch"].nn.Module
    if not all(inherits(kind, base, _MAKE_THE_STATE_DICT) for kind in classes):
        return None
    renaming, distinct = _renaming_hook(), dict(zip(map(id, hooks), hooks, strict=True))
    resharding = [hook for hook in distinct.values() if hook is not renaming]
    if not all(map(is_resharding_hook, resharding)):
        return None
    if resharding:
        for hook in resharding:
            hook()
        if (found := _native.walk_module(module)) is None:
            return None
        names, tensors, _, _ = found
    memory = _memory_signature(tensors)
    return None if memory is None else [names, memory, hooks.count(renaming)]
