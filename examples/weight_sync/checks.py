"""Checks each sync against a reference that travels by gloo and not by shardwire."""

from typing import Any

import torch
import torch.distributed as dist

from fused_llama import FusedLlama


def send_reference(model: Any, tokens: torch.Tensor) -> None:
    """Every trainer calls this while every worker calls `compare_with_reference`."""
    with torch.no_grad():
        logits = model(tokens).logits
    state = model.state_dict()
    shapes = {key: tensor.shape for key, tensor in state.items()}
    dist.broadcast_object_list([shapes, tokens, logits], src=0)
    for tensor in state.values():
        dist.broadcast(tensor.full_tensor(), src=0)


def _receive_reference() -> tuple[dict[str, torch.Tensor], torch.Tensor, torch.Tensor]:
    received: list[Any] = [None] * 3
    dist.broadcast_object_list(received, src=0)
    shapes, tokens, logits = received
    state = {key: torch.empty(shape) for key, shape in shapes.items()}
    for tensor in state.values():
        dist.broadcast(tensor, src=0)
    return state, tokens, logits


def _as_slice(indices: range, unit: int = 1) -> slice:
    return slice(indices.start * unit, indices.stop * unit)


def _expected(model: FusedLlama, whole: dict[str, torch.Tensor], name: str) -> torch.Tensor:
    """The worker's parameter `name`, cut out of the trainer's whole tensors."""
    *path, layer, _ = name.split(".")
    owner: Any = model.get_submodule(".".join(path))

    def sibling(other: str) -> torch.Tensor:
        return whole[name.replace(layer, other)]

    match layer:
        case "embed_tokens" | "lm_head":
            return whole[name][_as_slice(model.model.token_ids)]
        case "qkv_proj":
            q, kv = (
                _as_slice(owner.heads, owner.head_dim),
                _as_slice(owner.kv_heads, owner.head_dim),
            )
            return torch.cat([sibling("q_proj")[q], sibling("k_proj")[kv], sibling("v_proj")[kv]])
        case "o_proj":
            return whole[name][:, _as_slice(owner.heads, owner.head_dim)]
        case "gate_up_proj":
            return torch.cat(
                [sibling(half)[_as_slice(owner.units)] for half in ("gate_proj", "up_proj")]
            )
        case "down_proj":
            return whole[name][:, _as_slice(owner.units)]
    return whole[name]


class Checker:
    def __init__(self, model: FusedLlama) -> None:
        self._model = model
        self._pointers = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}

    def compare_with_reference(self) -> str:
        whole, tokens, trainer_logits = _receive_reference()
        state = self._model.state_dict()
        for name, tensor in state.items():
            expected = _expected(self._model, whole, name)
            unpadded = tensor[: len(expected)]
            if not torch.equal(unpadded.view(torch.int32), expected.view(torch.int32)):
                raise AssertionError(f"{name} differs from the trainer's")
            if tensor.data_ptr() != self._pointers[name]:
                raise AssertionError(f"{name} has moved")
        # The workers add in another order than the trainer, so logits differ by rounding.
        logits = self._model(tokens)
        torch.testing.assert_close(logits, trainer_logits, rtol=1e-4, atol=1e-3)
        error = (logits - trainer_logits).abs().max()
        return f"{len(state)} tensors bit-identical and unmoved; logits within {error:.1e}"
