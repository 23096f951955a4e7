"""Stores each leaf of a state dict as "KEY/its.path", and their nesting as "KEY/MAPPING"."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from shardwire.integrations.torchstore._client import MAY_HAVE_ENDED, LocalClient

_NESTING = "MAPPING"


def _is_branch(value: Any) -> bool:
    """A sequence of plain values, such as Adam's betas, is one leaf."""
    if type(value) in (list, tuple):
        return any(isinstance(inner, torch.Tensor) or _is_branch(inner) for inner in value)
    return isinstance(value, Mapping) and not isinstance(value, Counter)


def _rebuilt(
    branch: Any,
    change: Callable[[str, Any], Any],
    is_branch: Callable[[Any], bool] = _is_branch,
    path: str = "",
) -> Any:
    """A copy with `change(path, leaf)` in place of each leaf."""

    def child(name: object, value: Any) -> Any:
        if is_branch(value):
            return _rebuilt(value, change, is_branch, f"{path}{name}.")
        return change(f"{path}{name}", value)

    if not isinstance(branch, Mapping):
        return type(branch)(child(index, value) for index, value in enumerate(branch))
    children = {name: child(name, value) for name, value in branch.items()}
    if not isinstance(branch, OrderedDict):
        return children
    ordered = OrderedDict(children)
    if hasattr(branch, "_metadata"):  # load_state_dict reads the layers' versions there.
        vars(ordered)["_metadata"] = branch._metadata
    return ordered


def flatten(state_dict: Mapping[Any, Any]) -> tuple[dict[str, Any], Any]:
    """The leaves by their paths, and a copy that has None in their place."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"a state dict must be a dict, not a {type(state_dict).__name__}")
    leaves: dict[str, Any] = {}

    def take(path: str, leaf: Any) -> None:
        if path in leaves or path == _NESTING:
            raise ValueError(f"the path '{path}' of the state dict is taken; rename that entry")
        leaves[path] = leaf

    return leaves, _rebuilt(state_dict, take)


def _filled(nesting: Any, leaf_at: Callable[[str], Any]) -> Any:
    return _rebuilt(nesting, lambda path, _: leaf_at(path), lambda value: value is not None)


async def put(
    client: LocalClient,
    key: str,
    state_dict: Mapping[Any, Any],
    dtype: torch.dtype | None,
    preserved: Collection[str],
) -> None:
    leaves, nesting = flatten(state_dict)
    for path, leaf in leaves.items():
        is_floating = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
        if dtype is not None and is_floating and path not in preserved:
            leaves[path] = leaf.detach().to(dtype)
    if leaves:
        await client.put_batch({f"{key}/{path}": leaf for path, leaf in leaves.items()})
    await client.put(f"{key}/{_NESTING}", nesting)


async def get(
    client: LocalClient, key: str, destination: Mapping[Any, Any] | None, strict: bool
) -> Any:
    try:
        nesting = await client.get(f"{key}/{_NESTING}")
    except KeyError as error:
        raise RuntimeError(f"there is no state dict '{key}'; {MAY_HAVE_ENDED}") from error
    paths: list[str] = []
    _filled(nesting, paths.append)
    own = {} if destination is None else flatten(destination)[0]
    if strict and destination is not None and own.keys() != set(paths):
        raise AssertionError(
            f"the state dict does not match '{key}': only it has {sorted(own.keys() - paths)[:5]}, "
            f"and only the store has {sorted(paths - own.keys())[:5]}; strict=False allows that"
        )
    tensors = {path: leaf for path, leaf in own.items() if isinstance(leaf, torch.Tensor)}
    wanted = {f"{key}/{path}": tensors.get(path) for path in paths}
    values = await client.get_batch(wanted) if wanted else {}
    return _filled(nesting, lambda path: values[f"{key}/{path}"])
