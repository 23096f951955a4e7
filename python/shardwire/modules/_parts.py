"""A module's tensors as Parts under live names or a checkpoint's."""

import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from shardwire._checkpoints._boxes import boxes_of, global_shape_of
from shardwire._checkpoints._naming import Naming
from shardwire._errors import InvalidArgument, Unsupported
from shardwire._parts import ModelPart, Part, list_parts, native_parts
from shardwire._slices import Slice
from shardwire._tensors.flat_parameters import flat_parts, is_flattened
from shardwire._tensors.modules import Module, is_module, module_parts
from shardwire._tensors.unwrapping import refuse_placeholders
from shardwire._tensors.wrappers import inner_key, root_module

_namings: weakref.WeakKeyDictionary[Any, Naming] = weakref.WeakKeyDictionary()


def _check_module(module: object) -> None:
    if not is_module(module):
        raise InvalidArgument(f"give a torch.nn.Module, not a {type(module).__name__}")


def live_parts(module: Module) -> list[Part]:
    """A Part for each key of the module's state, without what wrappers add to it, with no gather.

    Each has its `global_shape`. Its `tensor` may be a shard of any kind, or empty: give the Part to
    `share` as it is or under another key, or look at its values through `boxes`.
    """
    _check_module(module)
    given: Any = module
    if (parts := flat_parts(module)) is None:
        if any(map(is_flattened, given.parameters())):
            raise Unsupported(
                "FSDP1's shards cannot be told without a gather; give its outermost wrapper, "
                "around a model with no state_dict hooks and only plain, contiguous parameters"
            )
        parts = module_parts(module, module.state_dict())[0]
    refuse_placeholders(parts)
    prefix = root_module(module)[1]
    return [
        dataclasses.replace(
            part, key=inner_key(part.key).removeprefix(prefix), global_shape=global_shape_of(part)
        )
        for part in parts
    ]


def boxes(part: Part) -> list[tuple[Slice, Any]]:
    """What this rank holds of a Part's key, as boxes, each with a plain view of its memory."""
    if (shape := global_shape_of(part)) is None:
        raise InvalidArgument(f"'{part.key}' has a slice, and so needs its global shape")
    native_parts([part], writable=False)
    found = boxes_of(part, shape, writable=False)
    return [(Slice(box.offsets, box.tensor.shape), box.tensor) for box in found]


def computed(key: str, tensor: Any, slice: Slice, global_shape: Sequence[int]) -> Part:
    """A Part that a callable makes for one publish, which copies it and lets it go."""
    return ModelPart(key, tensor, slice, global_shape, is_copy=True)


def checkpoint_parts(model: Module, parts: Iterable[Part]) -> list[Part]:
    """Views of `parts` under the names that `model.save_pretrained` would write.

    `parts` have the live names of this model of transformers 5; for any other module they stay as
    they are. Tensors that the checkpoint joins must all be among them, even if they are empty here.
    """
    _check_module(model)
    return _namings.setdefault(model, Naming()).apply(model, list_parts(parts))
