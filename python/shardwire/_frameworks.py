"""Wraps memory that the engine allocated as a tensor of the caller's framework."""

import importlib.util
from collections.abc import Callable
from typing import Any, Literal

from shardwire._cuda import HOST
from shardwire._dtypes import DLPACK_TYPES
from shardwire._errors import InvalidArgument, Unsupported
from shardwire._native import Memory

Framework = Literal["torch", "numpy", "dlpack"]


def _as_torch(memory: Memory) -> Any:
    import torch

    # By way of bytes, since not every release of torch imports every type from DLPack.
    storage = torch.utils.dlpack.from_dlpack(memory.raw()).untyped_storage()
    tensor = torch.empty(0, dtype=getattr(torch, memory.dtype), device=storage.device)
    tensor.set_(storage, 0, memory.shape, memory.strides)
    if memory.pinned and tensor.is_cpu and torch.cuda.is_available():
        tensor = tensor.pin_memory()
    return tensor.requires_grad_(memory.requires_grad)


def _numpy_dtype(name: str) -> Any:
    import numpy

    if hasattr(numpy, name):
        return numpy.dtype(name)
    if importlib.util.find_spec("ml_dtypes") is not None:
        import ml_dtypes

        if hasattr(ml_dtypes, name):
            return numpy.dtype(getattr(ml_dtypes, name))
    raise Unsupported(
        f"NumPy has no {name}; use framework='torch', or install ml_dtypes for bfloat16 and FP8"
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
    """Refuses a framework that is not there, so that nothing is read in vain."""
    fits = _is_available if gpu == HOST else _reaches_gpu
    name = next(filter(fits, _WRAPPERS)) if framework is None else framework
    if not isinstance(name, str) or name not in _WRAPPERS:
        raise InvalidArgument(f"unknown framework {name!r}; use one of {', '.join(_WRAPPERS)}")
    if not _is_available(name):
        raise Unsupported(f"{name} is not installed")
    if gpu != HOST and not _reaches_gpu(name):
        raise Unsupported(f"this {name} has no CUDA tensors; use framework='dlpack', or the CPU")
    return lambda memory: bytes(memory.raw()) if memory.is_bytes else _WRAPPERS[name](memory)
