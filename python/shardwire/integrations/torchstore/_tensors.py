"""Prepares the caller's tensors for a put on another thread."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor


def to_put(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor that every rank holds whole is a plain tensor, which any one of them may put."""
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor.resolve_conj().resolve_neg()
    mesh = tensor.device_mesh
    is_whole = mesh.size() == 1 or all(placement.is_replicate() for placement in tensor.placements)
    return tensor.to_local() if is_whole and mesh.get_coordinate() is not None else tensor


def current_streams(values: Iterable[Any]) -> list[torch.cuda.Stream] | None:
    """Those of the calling thread. A pinned tensor may be in use on the current GPU."""
    if not torch.cuda.is_initialized():
        return None
    gpus = {value.device.index for value in values if getattr(value, "is_cuda", False)}
    return [torch.cuda.current_stream(gpu) for gpu in gpus | {torch.cuda.current_device()}]
