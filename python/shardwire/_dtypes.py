"""Element types. The engine knows them by PyTorch's names."""

import sys
from typing import Any

from shardwire import _native
from shardwire._arguments import text
from shardwire._errors import InvalidArgument, Unsupported

DLPACK_TYPES = {
    "bool": (6, 8),
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    **{f"complex{bits}": (5, bits) for bits in (32, 64, 128)},
    "float8_e4m3fn": (10, 8),
    "float8_e5m2": (12, 8),
}
"""The DLPack code and width of every type that can be moved."""


def supported(name: str) -> str:
    # Exact names only: "float8_e4m3" is an alias in text, but another type in NumPy.
    if name not in DLPACK_TYPES:
        raise Unsupported(f"the dtype {name} cannot be moved; view the tensor as integers")
    return name


def name_in_torch(dtype: object) -> str:
    return supported(str(dtype).removeprefix("torch."))


def name_in_numpy(dtype: Any) -> str:
    if not dtype.isnative:
        raise Unsupported(
            f"the dtype {dtype.str} is byte-swapped; use astype(dtype.newbyteorder('='))"
        )
    return supported(dtype.name)


def name_in_dlpack(code: int, bits: int, lanes: int) -> str:
    for name, known in DLPACK_TYPES.items():
        if (code, bits, lanes) == (*known, 1):
            return name
    raise Unsupported(f"the DLPack type with code {code}, {bits} bits and {lanes} lanes is unknown")


def is_numpy_dtype(dtype: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and (
        isinstance(dtype, numpy.dtype)
        or (isinstance(dtype, type) and issubclass(dtype, numpy.generic))
    )


def dtype_name(dtype: object) -> str:
    """Takes a dtype of torch or NumPy, or a name such as "bf16"."""
    if isinstance(dtype, str):
        return _native.dtype_name(text(dtype, "a dtype"))
    if is_numpy_dtype(dtype):
        return name_in_numpy(sys.modules["numpy"].dtype(dtype))
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(dtype, torch.dtype):
        return name_in_torch(dtype)
    raise InvalidArgument(f"{dtype!r} is not a dtype of torch or NumPy, nor the name of one")
