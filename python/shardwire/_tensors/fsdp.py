"""FSDP2 computes with gathered copies of its parameters, which it may keep or free at any time."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from shardwire._tensors.unwrapping import storage_of


def gathered_groups() -> list[Any]:
    """The FSDP2 parameter groups in this process that are unsharded, or are being gathered."""
    states = sys.modules.get("torch.distributed._composable_state")
    groups: list[Any] = []
    for reference in [] if states is None else list(states._module_state_mapping.values()):
        state = reference()
        several = getattr(state, "_fsdp_param_groups", None)
        groups += [getattr(state, "_fsdp_param_group", None)] if several is None else several
    return [
        group
        for group in groups
        if group is not None and (not group.is_sharded or group._all_gather_result is not None)
    ]


def is_resharding_hook(hook: Any) -> bool:
    """Whether it is FSDP2's `state_dict` hook, which reshards a group and ignores its arguments."""
    return getattr(hook, "__name__", None) == "to_sharded_hook" and hook.__module__.startswith(
        "torch.distributed."
    )


def reshard(module: Any) -> None:
    """Puts the shards back in the place of gathered parameters, as `state_dict()` would."""
    for layer in module.modules():
        for hook in filter(is_resharding_hook, layer._state_dict_pre_hooks.values()):
            hook()


def gathered_storages(groups: list[Any]) -> set[Any]:
    copies = []
    for parameter in (each for group in groups for each in group.fsdp_params):
        copies += parameter.all_gather_outputs
        copies += getattr(parameter, "_unsharded_inner_tensors", [])
        copies.append(getattr(parameter, "_sharded_post_forward_param_data", None))
    return set(map(storage_of, copies)) - {None}


def drop_cached_copies(shards: Iterable[Any]) -> None:
    """Makes the next forward pass gather these again, and cast them again under autocast."""
    if (torch := sys.modules.get("torch")) is not None:
        torch.clear_autocast_cache()
    groups = gathered_groups()
    storages = set(map(storage_of, shards)) - {None} if groups else set()
    for group in groups:
        if any(storage_of(each.sharded_param) in storages for each in group.fsdp_params):
            group.wait_for_unshard()  # A prefetched copy has the old values too.
            group.reshard()
