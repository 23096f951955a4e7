"""Learns what `save_pretrained` would write, by running transformers' rules on stand-in tensors."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from shardwire._arguments import Shape
from shardwire._checkpoints._blocks import has_each_element_once
from shardwire._checkpoints._conversion import Conversion, Piece, Saved, renamed
from shardwire._errors import Unsupported
from shardwire._tensors.wrappers import inner_module, own_class

LiveTypes = Mapping[str, tuple[Shape, Any]]
"""The whole shape and the torch dtype of each live tensor."""


def is_pretrained(module: Any) -> bool:
    """Whether it is a model of transformers 5, whose live tensors may differ from the saved."""
    modeling = sys.modules.get("transformers.modeling_utils")
    has_rules = "transformers.core_model_loading" in sys.modules
    return modeling is not None and has_rules and isinstance(module, modeling.PreTrainedModel)


def _unwrapped_copy(module: Any) -> Any:
    """Rules are chosen by the classes and paths of modules, both of which wrappers change."""
    module = inner_module(module)
    copy: Any = object.__new__(own_class(module))
    children = {
        name: _unwrapped_copy(each) for name, each in module._modules.items() if each is not None
    }
    vars(copy).update(vars(module), _modules=children)
    return copy


def other_rules(model: Any) -> Iterator[list[Any]]:
    """A model saves by the rules that loading it needed, so that another's may differ from its."""
    from transformers import conversion_mapping, core_model_loading

    copy = _unwrapped_copy(model)
    prefix_change = getattr(core_model_loading, "PrefixChange", ())
    for add_legacy in (False, True):
        rules = conversion_mapping.get_model_conversion_mapping(copy, add_legacy=add_legacy)
        yield [rule for rule in rules if not isinstance(rule, prefix_change)]
        if any(isinstance(rule, prefix_change) for rule in rules):
            yield rules
    if (rules := _transposing_rules(copy)) is not None:
        yield rules


def _transposing_rules(model: Any) -> list[Any] | None:
    """Some rules transpose as they load if the shape asks for it, and never as they save.

    Released checkpoints are transposed, and engines load no others. None if it has no such rule.
    """
    from transformers import conversion_mapping

    rules: list[Any] = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    operations = [each for rule in rules for each in getattr(rule, "operations", ())]
    optional = [each for each in operations if getattr(each, "check_dims", False)]
    for operation in optional:
        operation.check_dims = False
    return rules if optional else None


def _saved_stand_ins(model: Any, live: LiveTypes, rules: list[Any] | None) -> dict[str, Any]:
    import torch
    from transformers.core_model_loading import revert_weight_conversion

    from shardwire._checkpoints._tracing import stand_in

    copy = _unwrapped_copy(model)
    # Composite operations reach a stand-in as their few basic ones only outside inference mode.
    with torch.inference_mode(False), torch.no_grad():
        state = {key: stand_in(key, *form) for key, form in live.items()}
        vars(copy)["get_parameter"] = dict(state).__getitem__  # The real ones may be shards.
        rules = _transposing_rules(copy) if rules is None else rules
        if rules is not None:
            vars(copy)["_weight_conversions"] = rules
        return dict(revert_weight_conversion(copy, state))


def _refusal(model: Any, reason: object) -> Unsupported:
    return Unsupported(
        f"the checkpoint of this {own_class(model).__name__} is not made of views of its tensors "
        f"({reason}); give its state_dict(), which has the live names"
    )


def trace(model: Any, live: LiveTypes, rules: list[Any] | None = None) -> Conversion:
    """By default, it follows the rules that the model would be saved by."""
    try:
        saved = {
            key: (t.sizes, t.blocks) for key, t in _saved_stand_ins(model, live, rules).items()
        }
    except Exception as error:  # A rule may do anything with what it takes for a tensor.
        raise _refusal(model, error) from error
    conversion = {key: Saved(shape, []) for key, (shape, _) in live.items()}
    for key, (shape, blocks) in saved.items():
        padded = next((block.source for block in blocks if block.source is not None), "")
        if not padded and blocks:
            raise _refusal(model, f"'{key}' is made from none of them")
        for block in blocks:
            conversion[block.source or padded].pieces.append(Piece(key, shape, block))
    for key, (shape, pieces) in conversion.items():
        if 0 in shape:
            conversion[key] = renamed(key, key, shape)
        elif not has_each_element_once((piece.block for piece in pieces), shape):
            raise _refusal(model, f"it does not have each element of '{key}' once")
    return conversion
