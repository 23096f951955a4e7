"""Looks through the wrappers of DDP, DeepSpeed, FSDP, compiling and activation checkpointing."""

import re
import sys
from typing import Any

_INNER_NAMES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_INNER_STEPS = re.compile(rf"(?<![^.])({'|'.join(_INNER_NAMES)})\.")
_ALL_STEPS = re.compile(rf"(?<![^.])({'|'.join(_INNER_NAMES)}|module)\.")


def inner_module(module: Any) -> Any:
    """Takes off the wrappers that may stand at any depth of a model."""
    while name := next((name for name in _INNER_NAMES if name in module._modules), None):
        module = module._modules[name]
    return module


def root_module(module: Any) -> tuple[Any, str]:
    """The model inside all wrappers, and the prefix that its keys have after `inner_key`.

    Only at the root is a lone child called "module" taken for wrapped: a model may use that name.
    """
    module, prefix = inner_module(module), ""
    while [name for name, _ in module.named_children()] == ["module"]:
        module, prefix = inner_module(module._modules["module"]), prefix + "module."
    return module, prefix


def inner_key(key: str) -> str:
    return _INNER_STEPS.sub("", key) if "_mod" in key else key


def bare_key(key: str) -> str:
    """What is left when the engine matches keys that differ by wrappers."""
    return _ALL_STEPS.sub("", key) if "mod" in key else key


def own_class(module: Any) -> type:
    """`fully_shard` gives a module a new class, which derives from FSDPModule and the old one."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    mixin = getattr(fsdp, "FSDPModule", ())
    return next(kind for kind in type(module).__mro__ if not issubclass(kind, mixin))
