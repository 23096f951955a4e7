"""Publishes a model of peft: its adapter alone, or its weights with LoRA merged into them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import shardwire as sw
from shardwire import modules
from shardwire.integrations._versions import require_version

require_version("peft", "0.22")

import peft  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from peft.tuners import lora  # noqa: E402
from peft.tuners.tuners_utils import BaseTunerLayer  # noqa: E402
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper  # noqa: E402
from peft.utils.save_and_load import remove_torch_wrapper_names  # noqa: E402

__all__ = ["adapter", "merged"]

_BASE = "base_model.model."


def _peft_model(model: Any) -> Any:
    """`model` may be wrapped, as by DDP, FSDP or DeepSpeed."""
    inner = model
    while isinstance(inner, torch.nn.Module) and not isinstance(inner, peft.PeftModel):
        children = list(inner.children())
        inner = children[0] if len(children) == 1 else None
    if not isinstance(inner, peft.PeftModel):
        raise sw.InvalidArgument(f"give what get_peft_model returned, not a {type(model).__name__}")
    if any(hasattr(layer, "_tp_info") for layer in inner.modules()):
        raise sw.Unsupported("tensor parallelism without DTensors does not say what a rank holds")
    return inner


@contextlib.contextmanager
def _copies_named_by_prefix(inner: Any) -> Iterator[None]:
    """For the keys of `modules_to_save`, peft would call a `state_dict()` that FSDP1 gathers in."""

    def saved(name: str, state: dict[str, Any]) -> dict[str, Any]:
        prefix = f"modules_to_save.{name}."
        return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}

    copies = [layer for layer in inner.modules() if isinstance(layer, ModulesToSaveWrapper)]
    for layer in copies:
        vars(layer)["adapter_state_dict"] = saved
    try:
        yield
    finally:
        for layer in copies:
            del vars(layer)["adapter_state_dict"]


def adapter(
    model: Any, name: str = "default", *, save_embedding_layers: bool | str = "auto"
) -> Callable[[], list[sw.Part]]:
    """For `share`: views of one adapter's tensors, under the keys of adapter_model.safetensors.

    `save_embedding_layers` is as for `save_pretrained`.
    """
    inner = _peft_model(model)
    if name not in inner.peft_config:
        known = ", ".join(map(repr, inner.peft_config))
        raise sw.InvalidArgument(f"the model has no adapter {name!r}, only {known}")
    if inner.peft_config[name].is_prompt_learning:
        raise sw.Unsupported("the checkpoint of a learnt prompt is computed, and no view")

    @functools.lru_cache(maxsize=1)
    def saved_keys(shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> dict[str, str]:
        # Given the real tensors, peft would gather them.
        state = {key: torch.empty(shape, device="meta") for key, shape in shapes}
        live_keys = {id(tensor): key for key, tensor in state.items()}
        with _copies_named_by_prefix(inner):
            saved = peft.get_peft_model_state_dict(
                inner, dict(state), name, save_embedding_layers=save_embedding_layers
            )
        for key, tensor in saved.items():
            if id(tensor) not in live_keys:
                raise sw.Unsupported(f"peft computes '{key}' as it saves, so that is no view")
        return {key: live_keys[id(tensor)] for key, tensor in saved.items()}

    def parts() -> list[sw.Part]:
        live = {part.key: part for part in modules.live_parts(model)}
        keys = saved_keys(tuple((key, _shape(part)) for key, part in live.items()))
        return [dataclasses.replace(live[live_key], key=key) for key, live_key in keys.items()]

    return parts


def _shape(part: sw.Part) -> tuple[int, ...]:
    return tuple(part.global_shape or ())


class _Update(NamedTuple):
    """What one adapter adds to one weight."""

    layer: Any
    adapter: str
    a: sw.Part
    b: sw.Part

    def factors(self, a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Two matrices, or stacks of them, whose product has the weight's shape."""
        layer = self.layer
        transposed = isinstance(layer, lora.Embedding) or layer.fan_in_fan_out
        if getattr(layer, "_param_ndim", 2) == 3:
            a = a.unflatten(0, (layer.num_experts, -1))
            b = b.unflatten(1, (-1, layer.num_experts)).movedim(2, 0)
            transposed = not layer._did_swap_in_out_features
        return (a.mT, b.mT) if transposed else (b, a)


def _updates(path: str, layer: Any, live: dict[str, sw.Part]) -> list[_Update]:
    # A subclass may compute anything, unless it is the one that fully_shard makes.
    kind = next(each for each in type(layer).__mro__ if not each.__name__.startswith("FSDP"))
    if kind not in (lora.Linear, lora.Embedding, lora.ParamWrapper):
        raise sw.Unsupported(f"cannot merge '{path}', which is a {kind.__module__}.{kind.__name__}")
    if layer.merged and layer.disable_adapters:
        raise sw.InvalidArgument(f"'{path}' is disabled but still merged; call unmerge_adapter()")
    updates = []
    for name in [] if layer.merged or layer.disable_adapters else layer.active_adapters:
        if name in layer.lora_variant or layer.lora_bias.get(name):
            raise sw.Unsupported(f"cannot merge '{path}': it has lora_bias, or a variant like DoRA")
        key = f"lora_embedding_{{}}.{name}" if name in layer.lora_embedding_A else ""
        key = f"lora_{{}}.{name}.weight" if name in layer.lora_A else key
        if key:
            updates.append(_Update(layer, name, *(live[f"{path}.{key.format(x)}"] for x in "AB")))
    return updates


def _check_ties(base: Any) -> None:
    """A reader with the base model's config keeps one tensor for the embedding and the head."""
    if not getattr(getattr(base, "config", None), "tie_word_embeddings", False):
        return
    ends = [base.get_input_embeddings(), base.get_output_embeddings()]
    inside = [layer for end in ends if end is not None for layer in end.modules()]
    is_copied = any(isinstance(layer, ModulesToSaveWrapper) for layer in inside)
    if any(isinstance(layer, BaseTunerLayer) for layer in inside) or (
        is_copied and None not in ends and ends[0].weight is not ends[1].weight
    ):
        raise sw.Unsupported(
            "cannot merge: the config ties the embedding and the head, which the adapter makes "
            "differ; load the base model and the readers with tie_word_embeddings=False"
        )


class _Merger:
    """Computes this rank's shards of the merged weights."""

    def __init__(self, model: Any, group: Any) -> None:
        self._model, self._inner, self._group = model, _peft_model(model), group
        if any(each.peft_type != peft.PeftType.LORA for each in self._inner.peft_config.values()):
            raise sw.Unsupported("only LoRA can be merged; share adapter(model) instead")
        _check_ties(self._inner.get_base_model())

    def _base_and_updates(self) -> tuple[dict[str, sw.Part], dict[str, list[_Update]]]:
        """Both by the key that a tensor would have without peft."""
        live = {part.key: part for part in modules.live_parts(self._model)}
        updates: dict[str, list[_Update]] = {}
        stands_for: dict[str, str] = {}
        for path, layer in self._inner.named_modules(remove_duplicate=False):
            path = remove_torch_wrapper_names(path).replace("._orig_mod", "")
            if isinstance(layer, BaseTunerLayer):
                stands_for[path] = "base_layer."
                weight = f"{path}.{getattr(layer, 'parameter_name', 'weight')}"
                key = weight.replace(".base_layer", "")  # One module may have several of them.
                updates.setdefault(key, []).extend(_updates(path, layer, live))
            elif isinstance(layer, ModulesToSaveWrapper):
                active = [] if layer.disable_adapters else layer.active_adapters
                active = [name for name in active[:1] if name in layer.modules_to_save]
                stands_for[path] = f"modules_to_save.{active[0]}." if active else "original_module."
            elif isinstance(layer, AuxiliaryTrainingWrapper):
                raise sw.Unsupported(f"cannot merge '{path}', which is a {type(layer).__name__}")
        base = {}
        for key, part in live.items():
            if (plain := _without_peft(key, stands_for)) is not None:
                base[plain] = part
        if lost := [key for key, found in updates.items() if found and key not in base]:
            raise sw.Unsupported(f"cannot merge into '{lost[0]}': the model has no such tensor")
        return base, updates

    def _all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        backend = str(dist.get_backend(self._group))
        moved = tensor.cuda() if "nccl" in backend and "gloo" not in backend else tensor
        dist.all_reduce(moved, dist.ReduceOp.MAX, self._group)
        return moved.to(tensor.device)

    def _check_ranks_agree(self, factors: list[sw.Part]) -> None:
        digest = zlib.crc32(repr([(part.key, _shape(part)) for part in factors]).encode())
        if self._all_reduce(torch.tensor([digest, -digest])).tolist() != [digest, -digest]:
            raise sw.InvalidArgument(
                "the ranks hold different LoRA layers; as group=, give those of one pipeline stage"
            )

    def _whole(self, part: sw.Part) -> torch.Tensor:
        """The maximum over the ranks joins shards of any layout, and is not upset by replicas."""
        held = modules.boxes(part)
        if not _is_sharded(part):
            return torch.as_tensor(held[0][1], dtype=torch.float32)
        whole = torch.full(_shape(part), -math.inf, dtype=torch.float32, device=part.tensor.device)
        for box, values in held:
            whole[_ranges(box)] = values.float().nan_to_num(math.inf, math.inf, math.inf)
        whole = self._all_reduce(whole)
        if not whole.isfinite().all():
            raise sw.InvalidArgument(f"'{part.key}' is not finite, or the group lacks some of it")
        return whole

    def _merge(self, key: str, weight: sw.Part, updates: list[_Update]) -> list[sw.Part]:
        if weight.tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise sw.Unsupported(f"cannot merge into '{key}', which is {weight.tensor.dtype}")
        products = [
            (
                *each.factors(self._whole(each.a), self._whole(each.b)),
                each.layer.scaling[each.adapter],
            )
            for each in updates
        ]
        parts = []
        for box, values in modules.boxes(weight):
            *experts, rows, columns = _ranges(box)
            total = values.to(torch.float32, copy=True)
            for left, right, scaling in products:
                left, right = left[(*experts, rows)], right[(*experts, slice(None), columns)]
                with torch.autocast(total.device.type, enabled=False):
                    total += (left.to(total.device) @ right.to(total.device)).mul_(scaling)
            parts.append(modules.computed(key, total.to(values.dtype), box, _shape(weight)))
        return parts or [dataclasses.replace(weight, key=key)]

    def __call__(self) -> list[sw.Part]:
        base, updates = self._base_and_updates()
        factors = [part for found in updates.values() for u in found for part in (u.a, u.b)]
        if any(map(_is_sharded, factors)):
            self._check_ranks_agree(factors)
        parts = []
        with torch.inference_mode(False), torch.no_grad():
            for key, part in base.items():
                name = key.removeprefix(_BASE)
                found = updates.get(key)
                parts += (
                    self._merge(name, part, found)
                    if found
                    else [dataclasses.replace(part, key=name)]
                )
        return modules.checkpoint_parts(self._inner.get_base_model(), parts)


def _without_peft(key: str, stands_for: dict[str, str]) -> str | None:
    """`stands_for` has, by the path of each of peft's layers, the child that takes its place."""
    path, kept, rest = "", [], key
    while rest:
        step, _, rest = rest.partition(".")
        path = f"{path}.{step}" if path else step
        kept.append(step)
        while (child := stands_for.get(path)) is not None:
            if not rest.startswith(child):
                return None
            path, rest = f"{path}.{child[:-1]}", rest.removeprefix(child)
    return ".".join(kept)


def _is_sharded(part: sw.Part) -> bool:
    """The same on all ranks, even if one of them happens to hold the whole tensor."""
    marks = ("device_mesh", "ds_tensor")  # Of a DTensor, and of ZeRO-3.
    return part.slice is not None or any(hasattr(part.tensor, mark) for mark in marks)


def _ranges(box: sw.Slice) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(box.offsets, box.shape, strict=True))


def merged(model: Any, *, group: Any = None) -> Callable[[], list[sw.Part]]:
    """For `share`: the weights with the active LoRA adapters added, under the base model's keys.

    The model does not change. Each publish computes this rank's shards of the weights that have an
    adapter, and copies them into the share. The others are served in place.

    If LoRA's factors are sharded, they are gathered over `group`, by default all ranks. `share` and
    each publish are then collective.
    """
    return _Merger(model, group)
