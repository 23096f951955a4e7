"""Checks that turn a caller's arguments into what the native module takes."""

import numbers
import operator
from collections.abc import Iterable
from typing import Any, Literal, SupportsIndex

from shardwire import _native
from shardwire._errors import InvalidArgument

Shape = tuple[int, ...]
Names = str | Iterable[str] | None
Method = Literal["auto", "direct", "span", "pack"]

_INT64 = range(-(2**63), 2**63)


def _whole_number(value: Any, name: str, allowed: range, wanted: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidArgument(f"{name} must be {wanted}, not {value!r}") from None
    if number not in allowed:
        raise InvalidArgument(f"{name} must be {wanted}, not {number}")
    return number


def integer(value: SupportsIndex, name: str) -> int:
    return _whole_number(value, name, _INT64, "a 64-bit integer")


def integers(values: Iterable[SupportsIndex], name: str) -> Shape:
    if not isinstance(values, Iterable):
        raise InvalidArgument(f"{name} must be a sequence of integers, not {values!r}")
    each = f"each number in {name}"
    return tuple([integer(value, each) for value in values])


def version_number(value: SupportsIndex) -> int:
    return _whole_number(value, "a version", range(2**64), "an integer from 0 to 2**64 - 1")


def optional_version(value: SupportsIndex | None) -> int | None:
    return None if value is None else version_number(value)


def text(value: str, name: str) -> str:
    # The value stays out of these messages, since it may be a token or a whole model.
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must be a string, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"{name} is not valid Unicode: {error.reason}") from None
    return value


def optional_text(value: str | None, name: str) -> str:
    """None becomes an empty string, for which the engine uses its default."""
    return "" if value is None else text(value, name)


def checked_key(key: str) -> str:
    return text(key, "a key")


def registry_address(address: str) -> str:
    return text(address, "the registry's address (Registry.address, or HOST:PORT)")


def flag(value: bool, name: str) -> bool:
    if value not in (True, False):
        raise InvalidArgument(f"{name} must be True or False, not {value!r}")
    return bool(value)


def duration(value: float, name: str) -> float:
    if not isinstance(value, numbers.Real):
        raise InvalidArgument(f"{name} must be a number of seconds, not {value!r}")
    return float(value)


def seconds(timeout: float | None) -> float:
    return _native.DEFAULT_TIMEOUT if timeout is None else duration(timeout, "timeout")


def _names(names: Names, name: str) -> list[str]:
    if names is None:
        return []
    if isinstance(names, str):
        names = names.split(",")
    if not isinstance(names, Iterable):
        raise InvalidArgument(f"{name} must be a list of names, not {names!r}")
    return [text(each, f"each name in {name}").strip() for each in names]


def transport_options(
    transports: Names,
    devices: Names,
    token: str | None,
    staging_bytes: int,
    require_gpu_direct: bool = False,
) -> _native.TransportOptions:
    return _native.TransportOptions(
        _names(transports, "transports"),
        _names(devices, "devices"),
        optional_text(token, "token"),
        integer(staging_bytes, "staging_bytes"),
        flag(require_gpu_direct, "require_gpu_direct"),
    )
