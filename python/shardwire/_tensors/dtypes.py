"""Element types. The engine knows them by PyTorch's names."""

import sys
from typing import Any

from shardwire import _native
from shardwire._arguments import text
from shardwire._errors import InvalidArgument, Unsupported

_INT, _UINT = 0, 1

_NAMED_IN_DLPACK = {
    "bool": (6, 8, 1),
    **{f"int{bits}": (_INT, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (_UINT, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    "bfloat16": (4, 16, 1),
    **{f"complex{bits}": (5, bits, 1) for bits in (32, 64, 128)},
    "float8_e4m3fn": (10, 8, 1),
    "float8_e4m3fnuz": (11, 8, 1),
    "float8_e5m2": (12, 8, 1),
    "float8_e5m2fnuz": (13, 8, 1),
    "float8_e8m0fnu": (14, 8, 1),
    "float6_e2m3fn_x4": (15, 6, 4),
    "float6_e3m2fn_x4": (16, 6, 4),
    "float4_e2m1fn_x2": (17, 4, 2),
}

DLPACK_TYPES = {
    **_NAMED_IN_DLPACK,
    # The others are exported as integers of their size, as torch's own uint1 to int7 are.
    **{f"int{bits}": (_INT, 8, 1) for bits in range(1, 8)},
    **{f"uint{bits}": (_UINT, 8, 1) for bits in range(1, 8)},
    **dict.fromkeys(("bits1x8", "bits2x4", "bits4x2", "bits8"), (_UINT, 8, 1)),
    **dict.fromkeys(("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"), (_UINT, 8, 1)),
    "float8_e5m3fnu": (_UINT, 8, 1),
    "bits16": (_UINT, 16, 1),
    "bcomplex32": (_UINT, 32, 1),
}
"""The DLPack code, bits and lanes of every type that can be moved."""

_NAMES_BY_DLPACK_TYPE = {kind: name for name, kind in _NAMED_IN_DLPACK.items()}


def element_size(name: str) -> int:
    _, bits, lanes = DLPACK_TYPES[name]
    return bits * lanes // 8


def supported(name: str) -> str:
    # Exact names only: "float8_e4m3" is an alias in text, but another type in NumPy.
    if name in DLPACK_TYPES:
        return name
    if name.startswith(("qint", "quint")):
        raise Unsupported(
            f"a {name} tensor keeps its scales outside its memory; "
            "give its dequantize(), or its int_repr() and its scales"
        )
    raise Unsupported(f"the dtype {name} cannot be moved; view the tensor as integers")


def name_in_torch(dtype: object) -> str:
    return supported(str(dtype).removeprefix("torch."))


def numpy_record(name: str) -> Any:
    """Stands in for a type that NumPy lacks: its bytes, in one field that has its name."""
    return sys.modules["numpy"].dtype([(name, "u1", (element_size(name),))])


def name_in_numpy(dtype: Any) -> str:
    if not dtype.isnative:
        raise Unsupported(
            f"the dtype {dtype.str} is byte-swapped; use astype(dtype.newbyteorder('='))"
        )
    if dtype.names and dtype.names[0] in DLPACK_TYPES and dtype == numpy_record(dtype.names[0]):
        return supported(dtype.names[0])
    return supported(dtype.name)


def name_in_dlpack(code: int, bits: int, lanes: int) -> str:
    if name := _NAMES_BY_DLPACK_TYPE.get((code, bits, lanes)):
        return name
    described = f"the DLPack type with code {code}, {bits} bits and {lanes} lanes"
    if bits * lanes % 8:
        raise Unsupported(f"{described} is not whole bytes; view the tensor as uint8")
    raise Unsupported(f"{described} is unknown")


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
