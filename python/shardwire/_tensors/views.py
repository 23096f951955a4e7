"""Describes the memory of torch, NumPy and DLPack tensors to the engine, without copying it.

A framework is never imported here: a tensor of one that is not loaded cannot exist.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from shardwire._errors import InvalidArgument, Unsupported
from shardwire._native import MemoryFormat, View, import_dlpack, is_on_gpu, start_gpu_driver
from shardwire._tensors import dtypes
from shardwire._tensors.cuda import note_other_framework
from shardwire._tensors.tracking import UNTRACKED, track

if TYPE_CHECKING:
    import torch

_DLPACK_HOST_DEVICES = (1, 3, 11)  # Ordinary memory, and that pinned by CUDA or by ROCm.
_DLPACK_CUDA_DEVICES = (2, 13)


def is_torch(value: object) -> bool:
    module = sys.modules.get("torch")
    return module is not None and isinstance(value, module.Tensor)


def inherits(kind: type, base: type, names: Iterable[str]) -> bool:
    """Whether it derives from `base`, and overrides none of these."""
    return issubclass(kind, base) and all(
        getattr(kind, name, None) is getattr(base, name, None) for name in names
    )


@functools.lru_cache(maxsize=256)
def is_plain_class(kind: type) -> bool:
    """Whether it is torch's Tensor, its Parameter, or a Parameter that changes no operation."""
    torch = sys.modules.get("torch")
    operations = ("__torch_function__", "__torch_dispatch__", "detach")
    return torch is not None and (
        kind is torch.Tensor or inherits(kind, torch.nn.Parameter, operations)
    )


def is_plain(value: object) -> bool:
    """A quick way past the tests for lazy tensors and for each kind of wrapper."""
    kind: type = type(value)
    return is_plain_class(kind)


def is_parameter(value: object) -> bool:
    module = sys.modules.get("torch")
    return module is not None and isinstance(value, module.nn.Parameter)


def is_lazy(value: object) -> bool:
    """Whether it is a lazy module's parameter or buffer, on which most operations raise."""
    if is_plain(value) or not is_torch(value):
        return False
    return bool(sys.modules["torch"].nn.parameter.is_lazy(value))


def _is_numpy(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)


def is_tensor(value: object) -> bool:
    return is_torch(value) or _is_numpy(value) or hasattr(value, "__dlpack__")


def can_take_views(value: object) -> bool:
    return is_torch(value) or _is_numpy(value)


def strides_of(tensor: Any) -> tuple[int, ...]:
    """In elements for torch and in bytes for NumPy, as `strided_view` takes them."""
    return tuple(tensor.stride() if is_torch(tensor) else tensor.strides)


def strided_view(tensor: Any, shape: Sequence[int], strides: Sequence[int], first: int) -> Any:
    """`first` is the distance from the tensor's first element to that of the view."""
    if is_torch(tensor):
        return tensor.as_strided(shape, strides, tensor.storage_offset() + first)
    as_strided = sys.modules["numpy"].lib.stride_tricks.as_strided
    return as_strided(as_strided(tensor, (2,), (first,))[1:], shape, strides)


class InnerView:
    """A plain view of some of the memory inside `outer`, such as a DTensor.

    A write through `outer` counts only in that one's version, which must therefore be watched too.
    """

    __slots__ = ("outer", "view")

    def __init__(self, view: Any, outer: Any) -> None:
        self.view = view
        self.outer: Any = outer.outer if isinstance(outer, InnerView) else outer

    def __getattr__(self, name: str) -> Any:
        if name not in ("shape", "dtype", "device"):
            raise AttributeError(name)
        return getattr(self.view, name)


def view_of(tensor: Any, *, writable: bool, wrapper: Any = None) -> View:
    """`wrapper` is the tensor, such as a DTensor, that this one lies inside."""
    if is_torch(tensor):
        return _torch_view(tensor, wrapper.outer if isinstance(wrapper, InnerView) else wrapper)
    if _is_numpy(tensor):
        return _numpy_view(tensor, writable)
    if hasattr(tensor, "__dlpack__"):
        return _dlpack_view(tensor, writable)
    remedy = (
        "give its state_dict()" if hasattr(tensor, "state_dict") else "make it one, or leave it out"
    )
    raise InvalidArgument(f"a value of type {type(tensor).__name__} is not a tensor; {remedy}")


def _require_cuda() -> None:
    try:
        start_gpu_driver()
    except Unsupported as error:
        raise Unsupported(f"a CUDA tensor cannot be used here: {error}") from None


def _check_on_gpu(address: int, shape: Sequence[int]) -> None:
    """Refuses an address that CUDA does not know, which the engine would treat as host memory."""
    if 0 not in shape and not is_on_gpu(address):
        raise InvalidArgument("its GPU memory has been freed or is asleep; wake it up first")


def _check_torch(tensor: torch.Tensor) -> None:
    import torch

    if is_lazy(tensor):
        raise InvalidArgument("a lazy module's tensor has no data; run a forward pass first")
    if tensor.is_nested:
        raise Unsupported("a nested tensor cannot be moved; unbind it first")
    if tensor.layout != torch.strided:
        layout = str(tensor.layout).removeprefix("torch.")
        raise Unsupported(f"the layout {layout} cannot be moved; make the tensor dense first")
    if tensor.is_meta:
        raise InvalidArgument("a meta tensor has no data; materialise it first")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Unsupported(
            f"a {type(tensor).__name__} does not keep its values in plain memory; "
            "give the tensors that do"
        )
    if tensor.is_cuda:
        _require_cuda()
    elif not tensor.is_cpu:
        raise Unsupported(f"tensors on {tensor.device} are not supported")
    if tensor.is_conj() or tensor.is_neg():
        remedy = "resolve_conj" if tensor.is_conj() else "resolve_neg"
        raise Unsupported(f"the view's values differ from its memory; call {remedy}() first")


def _torch_format(tensor: torch.Tensor) -> MemoryFormat:
    import torch

    if tensor.is_contiguous():
        return MemoryFormat.CONTIGUOUS
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    if channels_last is not None and tensor.is_contiguous(memory_format=channels_last):
        return MemoryFormat.CHANNELS_LAST
    return MemoryFormat.PRESERVE


def _elements_spanned(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _torch_view(tensor: torch.Tensor, wrapper: torch.Tensor | None) -> View:
    _check_torch(tensor)
    dtype = dtypes.name_in_torch(tensor.dtype)
    shape, strides = tensor.shape, tensor.stride()
    storage = tensor.untyped_storage()
    end = (tensor.storage_offset() + _elements_spanned(shape, strides)) * tensor.element_size()
    if tensor.numel() > 0 and end > storage.nbytes():
        raise InvalidArgument("the tensor's storage has been freed or shrunk")
    if tensor.is_cuda:
        _check_on_gpu(tensor.data_ptr(), shape)
    tracking, owner = track(tensor, storage, wrapper)
    return View(
        tensor.data_ptr(),
        dtype,
        shape,
        strides,
        _torch_format(tensor),
        tensor.requires_grad or (wrapper is not None and wrapper.requires_grad),
        tensor.is_pinned(),
        owner,
        tracking,
    )


def _numpy_view(value: Any, writable: bool) -> View:
    numpy = sys.modules["numpy"]
    masked = sys.modules.get("numpy.ma")
    if masked is not None and isinstance(value, masked.MaskedArray):
        raise Unsupported("a masked array would lose its mask; give its data and mask apart")
    if writable and (isinstance(value, numpy.generic) or not value.flags.writeable):
        raise InvalidArgument("the destination is read-only")
    array = numpy.asarray(value)
    dtype = dtypes.name_in_numpy(array.dtype)
    steps = [step if size > 1 else 0 for size, step in zip(array.shape, array.strides, strict=True)]
    if any(step % array.itemsize for step in steps):
        raise Unsupported(f"the strides {array.strides} are not whole elements; copy the array")
    strides = [step // array.itemsize for step in array.strides]
    order = MemoryFormat.CONTIGUOUS if array.flags.c_contiguous else MemoryFormat.PRESERVE
    address = array.__array_interface__["data"][0]
    return View(address, dtype, array.shape, strides, order, False, False, array, UNTRACKED)


def _dlpack_view(tensor: Any, writable: bool) -> View:
    # Asked first, since exporting a device's tensor may wait for the device.
    device, index = tensor.__dlpack_device__()
    if device in _DLPACK_CUDA_DEVICES:
        _require_cuda()
    elif device not in _DLPACK_HOST_DEVICES:
        raise Unsupported(f"tensors on DLPack device type {int(device)} are not supported")
    try:
        try:
            capsule = tensor.__dlpack__(max_version=(1, 1), copy=False)
        except TypeError:  # Producers from before DLPack 1 take neither argument.
            capsule = tensor.__dlpack__()
    except BufferError as error:
        raise Unsupported(f"the tensor cannot be exported without a copy: {error}") from error
    array = import_dlpack(capsule)
    if device in _DLPACK_CUDA_DEVICES:
        _check_on_gpu(array["address"], array["shape"])
        note_other_framework(index)
    if writable and not array["writable"]:
        raise InvalidArgument("the destination is read-only")
    return View(
        array["address"],
        dtypes.name_in_dlpack(*array["type"]),
        array["shape"],
        array["strides"],
        MemoryFormat.CONTIGUOUS,
        False,
        False,
        array["owner"],
        UNTRACKED,
    )
