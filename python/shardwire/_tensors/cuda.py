"""Converts `device` and `stream` arguments, without initialising CUDA or making a context."""

import sys
from typing import Any

from shardwire import _native
from shardwire._errors import InvalidArgument

HOST = -1
NativeStreams = list[tuple[int, int]]
"""(GPU, handle) for each stream. The GPU is HOST if it is unknown and the driver must be asked."""

_gpus_of_other_frameworks: set[int] = set()


def note_other_framework(gpu: int) -> None:
    """Stops using torch's stream as this GPU's default: it misses the other framework's work."""
    _gpus_of_other_frameworks.add(gpu)


def _started_torch_cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch.cuda if torch is not None and torch.cuda.is_initialized() else None


def device_index(device: object) -> int:
    """Takes None, "cpu", "cuda", "cuda:N", a torch.device or a GPU's number."""
    if device is None:
        return HOST
    name = f"cuda:{device}" if type(device) is int else str(device)
    if name == "cpu:0":  # Torch's other name for it.
        return HOST
    cuda = _started_torch_cuda()
    if name == "cuda" and cuda is not None:
        return int(cuda.current_device())
    return _native.parse_device(name)


def _native_stream(stream: Any) -> tuple[int, int]:
    if hasattr(stream, "cuda_stream"):
        return getattr(stream, "device_index", HOST), stream.cuda_stream
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        handle = (protocol() if callable(protocol) else protocol)[1]
    else:
        handle = getattr(stream, "ptr", stream)
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise InvalidArgument(
            f"stream must be a CUDA stream, its handle, or a list of them, not {stream!r}"
        )
    return HOST, handle


def native_streams(stream: object) -> NativeStreams:
    """By default, torch's current stream on each GPU. Call it after `view_of` on each tensor."""
    if stream is not None:
        several = stream if isinstance(stream, list | tuple) else [stream]
        return [_native_stream(each) for each in several]
    cuda = _started_torch_cuda()
    gpus = range(0 if cuda is None else cuda.device_count())
    return [
        (gpu, cuda.current_stream(gpu).cuda_stream)
        for gpu in gpus
        if gpu not in _gpus_of_other_frameworks
    ]
