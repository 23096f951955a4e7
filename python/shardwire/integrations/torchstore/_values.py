"""Turns values other than tensors into bytes and back, with their exact types and no pickle.

The bytes are a line of JSON, and then the contents of the `bytes` in the value. In the JSON, a list
that starts with a type's name stands for a value of that type.
"""

import json
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch.distributed.tensor import DTensor

_Kind = TypeVar("_Kind")


class _Serializer(NamedTuple):
    name: str
    dumps: Callable[[Any], Any]
    loads: Callable[[Any], Any]


def _dump_tensor(tensor: torch.Tensor) -> list[Any]:
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise TypeError("cannot store a sparse or quantised tensor without a serializer")
    data = bytearray(tensor.nbytes)
    _tensor_over(data, tensor.dtype, tensor.shape).copy_(tensor.detach())
    return [data, tensor.dtype, tensor.shape]


def _tensor_over(data: bytearray, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.reshape(shape)


def _dump_ordered(mapping: OrderedDict[Any, Any]) -> list[Any]:
    """A module's state dict has the versions of its layers in an attribute."""
    return [list(mapping.items()), vars(mapping)]


def _load_ordered(parts: list[Any]) -> OrderedDict[Any, Any]:
    mapping = OrderedDict(parts[0])
    vars(mapping).update(parts[1])
    return mapping


_TENSOR = _Serializer("tensor", _dump_tensor, lambda parts: _tensor_over(*parts))
_PLAIN: dict[type, _Serializer] = {
    # In hexadecimal, since Python limits the digits of a decimal number.
    int: _Serializer("int", hex, lambda digits: int(digits, 16)),
    complex: _Serializer("complex", lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    bytearray: _Serializer("bytearray", bytes, bytearray),
    tuple: _Serializer("tuple", list, tuple),
    set: _Serializer("set", list, set),
    frozenset: _Serializer("frozenset", list, frozenset),
    dict: _Serializer("dict", lambda mapping: list(map(list, mapping.items())), dict),
    OrderedDict: _Serializer("ordered", _dump_ordered, _load_ordered),
    Counter: _Serializer("counter", dict, Counter),
    torch.Size: _Serializer("size", list, torch.Size),
    torch.dtype: _Serializer("dtype", str, lambda name: getattr(torch, name[len("torch.") :])),
    torch.device: _Serializer("device", str, torch.device),
    torch.Tensor: _TENSOR,
    torch.nn.Parameter: _TENSOR,
}
_registered: dict[type, _Serializer] = {}
_loaders = {serializer.name: serializer.loads for serializer in _PLAIN.values()}


def register_serializer(
    kind: type[_Kind], dumps: Callable[[_Kind], Any], loads: Callable[[Any], _Kind]
) -> None:
    """Lets this process put and get objects of class `kind`, and of its subclasses.

    `dumps` turns one into a plain value, and `loads` turns that back. The class is known by its
    name, without its module. `register_serializer(object, pickle.dumps, pickle.loads)` covers every
    class, and lets any process that has joined the store run code in this one.
    """
    if not (isinstance(kind, type) and callable(dumps) and callable(loads)):
        raise TypeError("register_serializer takes a class and two functions")
    name = f"class {kind.__qualname__}"
    if any(other is not kind and known.name == name for other, known in _registered.items()):
        raise ValueError(f"another {name} has a serializer already")
    _registered[kind] = _Serializer(name, dumps, loads)
    _loaders[name] = loads


def _serializer_for(kind: type) -> _Serializer:
    if kind in _PLAIN:
        return _PLAIN[kind]
    if issubclass(kind, DTensor):
        raise TypeError("a DTensor cannot lie inside another value; use put_state_dict")
    for base in kind.__mro__:
        if base in _registered:
            return _registered[base]
    raise TypeError(
        f"{kind.__module__}.{kind.__qualname__} is not a plain value, and nothing is pickled "
        "unasked; call register_serializer for it in each process that puts or gets it"
    )


def encode(key: str, value: Any) -> bytes:
    contents: list[bytes] = []

    def tree_of(value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, float, str) or (kind is int and abs(value) < 2**64):
            return value
        if kind is bytes:
            contents.append(value)
            return ["bytes", len(value)]
        if kind is list:
            return ["list", list(map(tree_of, value))]
        serializer = _serializer_for(kind)
        return [serializer.name, tree_of(serializer.dumps(value))]

    try:
        return b"".join([json.dumps(tree_of(value)).encode(), b"\n", *contents])
    except TypeError as error:
        raise TypeError(f"cannot put '{key}': {error}") from error
    except RecursionError:
        raise ValueError(f"cannot put '{key}': it holds itself, or is nested too deep") from None


def decode(key: str, data: bytes) -> Any:
    position = data.index(b"\n") + 1

    def value_of(tree: Any) -> Any:
        nonlocal position
        if not isinstance(tree, list):
            return tree
        name, inner = tree
        if name == "bytes":
            position += inner
            return data[position - inner : position]
        if name == "list":
            return list(map(value_of, inner))
        if name not in _loaders:
            raise TypeError(f"cannot get '{key}': call register_serializer for {name} here too")
        return _loaders[name](value_of(inner))

    return value_of(json.loads(data[:position]))
