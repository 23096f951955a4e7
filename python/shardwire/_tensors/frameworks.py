"""Wraps memory that the engine allocated as a tensor of the caller's framework."""

import importlib.util
from collections.abc import Callable
from typing import Any, Literal

from shardwire._errors import InvalidArgument, Unsupported
from shardwire._native import Memory
from shardwire._tensors.cuda import HOST
from shardwire._tensors.dtypes import DLPACK_TYPES, element_size, numpy_record

Framework = Literal["torch", "numpy", "dlpack"]

_NEED_ML_DTYPES = {
    "bfloat16",
    "complex32",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float4_e2m1fn",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "int2",
    "int4",
    "uint2",
    "uint4",
}
"""Listed, so that the dtype of a new array does not depend on what is installed."""


def _as_torch(memory: Memory) -> Any:
    import torch

    # Imported as bytes, since torch neither imports every type from DLPack nor copies every type.
    raw = torch.utils.dlpack.from_dlpack(memory.raw())
    if memory.pinned and raw.is_cpu and torch.cuda.is_available():
        raw = raw.pin_memory()
    storage = raw.untyped_storage()
    if not hasattr(torch, memory.dtype):
        # Such as FP6, which torch's users hold as bytes along the last dim.
        size = element_size(memory.dtype)
        strides = [*(stride * size for stride in memory.strides), 1] if memory.strides else []
        raw.set_(storage, 0, [*memory.shape, size], strides)
        return raw.flatten(-2) if memory.shape else raw
    tensor = torch.empty(0, dtype=getattr(torch, memory.dtype), device=storage.device)
    tensor.set_(storage, 0, memory.shape, memory.strides)
    return tensor.requires_grad_(memory.requires_grad)


def _numpy_dtype(name: str) -> Any:
    import numpy

    if name not in _NEED_ML_DTYPES:
        return numpy.dtype(name) if hasattr(numpy, name) else numpy_record(name)
    if importlib.util.find_spec("ml_dtypes") is not None:
        import ml_dtypes

        if hasattr(ml_dtypes, name):
            return numpy.dtype(getattr(ml_dtypes, name))
    raise Unsupported(
        f"NumPy has no {name}; use framework='torch', or install an ml_dtypes that has it"
    )


def _as_numpy(memory: Memory) -> Any:
    import numpy

    dtype = _numpy_dtype(memory.dtype)
    strides = [stride * dtype.itemsize for stride in memory.strides]
    return numpy.ndarray(memory.shape, dtype, memoryview(memory.raw()), strides=strides or None)


def _as_dlpack(memory: Memory) -> Any:
    return memory.typed(*DLPACK_TYPES[memory.dtype])


_WRAPPERS = {"torch": _as_torch, "numpy": _as_numpy, "dlpack": _as_dlpack}


def _is_available(framework: str) -> bool:
    return framework == "dlpack" or importlib.util.find_spec(framework) is not None


def _reaches_gpu(framework: str) -> bool:
    if framework == "torch" and _is_available(framework):
        import torch

        return torch.version.cuda is not None
    return framework == "dlpack"


def wrapper_for(framework: Framework | None, gpu: int = HOST) -> Callable[[Memory], Any]:
    """Returns the function that wraps memory. Call it before reading, so that it fails early."""
    fits = _is_available if gpu == HOST else _reaches_gpu
    name = next(filter(fits, _WRAPPERS)) if framework is None else framework
    if not isinstance(name, str) or name not in _WRAPPERS:
        raise InvalidArgument(f"unknown framework {name!r}; use one of {', '.join(_WRAPPERS)}")
    if not _is_available(name):
        raise Unsupported(f"{name} is not installed")
    if gpu != HOST and not _reaches_gpu(name):
        raise Unsupported(f"this {name} has no CUDA tensors; use framework='dlpack', or the CPU")
    return lambda memory: bytes(memory.raw()) if memory.is_bytes else _WRAPPERS[name](memory)
