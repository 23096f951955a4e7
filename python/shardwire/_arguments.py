"""Checks that turn a caller's arguments into what the native module takes."""

import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

from shardwire import _native
from shardwire._errors import InvalidArgument

Shape = tuple[int, ...]
Names = str | Iterable[str] | None


def _whole_number(value: Any, name: str, allowed: range, wanted: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidArgument(f"{name} must be {wanted}, not {value!r}") from None
    if number not in allowed:
        raise InvalidArgument(f"{name} must be {wanted}, not {number}")
    return number


def integer(value: SupportsIndex, name: str) -> int:
    return _whole_number(value, name, range(-(2**63), 2**63), "a 64-bit integer")


def integers(values: Iterable[SupportsIndex], name: str) -> Shape:
    if not isinstance(values, Iterable):
        raise InvalidArgument(f"{name} must be a sequence of integers, not {values!r}")
    return tuple(integer(value, f"each number in {name}") for value in values)


def version_number(value: SupportsIndex) -> int:
    return _whole_number(value, "a version", range(2**64), "an integer from 0 to 2**64 - 1")


def optional_version(value: SupportsIndex | None) -> int | None:
    return None if value is None else version_number(value)


def checked_key(key: str) -> str:
    if not isinstance(key, str):
        raise InvalidArgument(f"a key must be a string, not {key!r}")
    return key


def seconds(timeout: float | None) -> float:
    return _native.DEFAULT_TIMEOUT if timeout is None else timeout


def _names(names: Names) -> list[str]:
    if isinstance(names, str):
        return [name.strip() for name in names.split(",")]
    return [] if names is None else list(names)


def transport_options(
    transports: Names, devices: Names, token: str | None, staging_bytes: int
) -> _native.TransportOptions:
    return _native.TransportOptions(
        _names(transports), _names(devices), token or "", integer(staging_bytes, "staging_bytes")
    )
