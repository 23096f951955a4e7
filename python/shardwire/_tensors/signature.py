"""Checks that a model's tensors are unchanged, far faster than converting them for the engine."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from shardwire._parts import Part
from shardwire._tensors.dtensor import is_dtensor
from shardwire._tensors.unwrapping import is_zero3, plain_tensor
from shardwire._tensors.views import is_tensor


def _label(part: Part) -> dict[str, Any]:
    shape = part.global_shape
    listed = tuple(shape) if isinstance(shape, Iterable) else shape
    return {**vars(part), "tensor": type(part), "global_shape": listed}


def signature_of(given: Mapping[str, Any] | list[Part]) -> list[Any]:
    """Equal to an earlier one only if the engine would get the same memory in the same form."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    plain_types = () if torch is None else (torch.Tensor, torch.nn.Parameter)
    strided = getattr(torch, "strided", None)
    entries: Iterable[tuple[Any, Any]] = (
        given.items() if isinstance(given, Mapping) else ((_label(p), p.tensor) for p in given)
    )
    signature: list[Any] = [type(given)]
    for label, value in entries:
        tensor = value if type(value) in plain_types else plain_tensor(value)
        signature.append(label)
        if type(tensor) in plain_types and tensor.layout is strided and not is_zero3(tensor):
            storage = tensor.untyped_storage()
            signature += storage._cdata, storage.nbytes(), tensor.data_ptr()
            signature += tensor.dtype, tensor.shape, tensor.stride()
            signature += tensor.requires_grad, tensor.is_conj(), tensor.is_neg()
            if tensor is not value and is_dtensor(value):
                signature.append(value._spec)
        elif numpy is not None and type(tensor) is numpy.ndarray:
            signature += tensor.__array_interface__, tensor.dtype
        elif is_tensor(tensor) or isinstance(tensor, Mapping | list | tuple | Part):
            signature.append(object())  # It equals no other, so these always count as changed.
    return signature
