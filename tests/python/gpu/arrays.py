"""A GPU array library in miniature, straight on the CUDA driver, that speaks DLPack."""

import array
import ctypes
import math
import time
from ctypes import POINTER, byref, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p

_driver = ctypes.CDLL("libcuda.so.1")
_kept = []
"""What the driver or a consumer may still point to."""


def call(name, *arguments):
    result = getattr(_driver, name)(*arguments)
    assert result == 0, f"{name} gave CUDA error {result}"


def enter_context():
    context = c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    call("cuCtxPushCurrent_v2", context)


class Tensor(ctypes.Structure):
    """DLManagedTensor, flattened."""

    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
    )


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_open_capsule = ctypes.PYFUNCTYPE(POINTER(Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_CAPSULE_NAME = b"dltensor"


class Stream:
    def __init__(self):
        handle = c_void_p()
        call("cuStreamCreateWithPriority", byref(handle), 1, 0)
        self.ptr = handle.value

    def after(self, function):
        """Holds up the stream's later work until the function has returned."""
        _kept.append(ctypes.CFUNCTYPE(None, c_void_p)(lambda _: function()))
        call("cuLaunchHostFunc", c_void_p(self.ptr), _kept[-1], None)

    def fill_slowly(self, target, byte):
        self.after(lambda: time.sleep(0.05))
        size = c_size_t(4 * math.prod(target.shape))
        call("cuMemsetD8Async", c_uint64(target.address), byte, size, c_void_p(self.ptr))

    def copy(self, to, source, size):
        call("cuMemcpyAsync", c_uint64(to), c_uint64(source), c_size_t(size), c_void_p(self.ptr))
        self.synchronize()

    def synchronize(self):
        call("cuStreamSynchronize", c_void_p(self.ptr))


class Array:
    """Two dims of int32. It is never freed."""

    def __init__(self, address, shape, strides=None, offset=0):
        self.address, self.shape, self.offset = address, shape, offset
        self.strides = strides or (shape[1], 1)

    @classmethod
    def of(cls, rows):
        values = array.array("i", [value for row in rows for value in row])
        address = c_uint64()
        call("cuMemAlloc_v2", byref(address), c_size_t(4 * len(values)))
        Stream().copy(address.value, values.buffer_info()[0], 4 * len(values))
        return cls(address.value, (len(rows), len(rows[0])))

    @classmethod
    def from_dlpack(cls, producer):
        _kept.append(producer.__dlpack__())
        tensor = _open_capsule(_kept[-1], _CAPSULE_NAME).contents
        assert (tensor.device_type, tensor.device_id, tensor.ndim, tensor.bits) == (2, 0, 2, 32)
        return cls(tensor.data, tensor.shape[:2], tensor.strides[:2])

    def rows(self):
        (height, width), (down, across) = self.shape, self.strides
        count = self.offset + (height - 1) * down + (width - 1) * across + 1
        values = array.array("i", bytes(4 * count))
        Stream().copy(values.buffer_info()[0], self.address, 4 * count)
        return [
            [values[self.offset + y * down + x * across] for x in range(width)]
            for y in range(height)
        ]

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None):
        shape, strides = (c_int64 * 2)(*self.shape), (c_int64 * 2)(*self.strides)
        _kept.append(Tensor(self.address, 2, 0, 2, 0, 32, 1, shape, strides, 4 * self.offset))
        return _new_capsule(ctypes.addressof(_kept[-1]), _CAPSULE_NAME, None)
