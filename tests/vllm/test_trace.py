"""`layouts.trace` on vLLM's own models, against vLLM's plan and against really loading them."""

import pytest
import torch
from safetensors.torch import load_file

import shardwire as sw
from tiny_models import tiny

# One with experts is first, so that vLLM makes their process group.
MODELS = ("qwen3_moe", "deepseek_v3", "gpt_oss", "gemma3_text", "llama", "gpt2", "bloom")


def moves(box, view, shape):
    """For each element, its index in the key and its address."""
    indices = torch.arange(torch.Size(shape).numel()).reshape(shape)[box].flatten()
    extent = 1 + sum((n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True))
    offsets = torch.arange(extent).as_strided(view.shape, view.stride()).flatten()
    return torch.stack([indices, view.data_ptr() + offsets * view.element_size()], 1)


def in_order(all_moves):
    joined = torch.cat([torch.empty(0, 2, dtype=torch.long), *all_moves])
    return joined[joined[:, 1].argsort()]


def box_of(part):
    sides = zip(part.slice.offsets, part.slice.shape, strict=True)
    return tuple(slice(start, start + size) for start, size in sides)


def check_model(model, source, rank):
    from vllm.distributed.weight_transfer.base import ParamMeta
    from vllm.model_executor.model_loader.reload import plan_loads, start_reload

    def state():
        return {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def assert_state_is(expected):
        torch.testing.assert_close(state(), expected, rtol=0, atol=0, equal_nan=True)

    start_reload(model)
    before = state()
    traced = sw.layouts.trace(model.load_weights, source, fills_padding=True)
    assert_state_is(before)
    # Ranks but the first load zeros in place of this key, since its values are added only once.
    zeroed = [key for key in source if key.endswith("experts.down_proj_bias") and rank > 0]
    assert list(traced.staged) == zeroed, traced.staged

    for part in traced.parts:
        part.tensor.copy_(source[part.key][box_of(part)].reshape(part.tensor.shape))
    for view, value in traced.padding:
        view.fill_(value)
    traced.load((key, source[key].clone()) for key in traced.staged)
    pulled = state()
    for name, tensor in model.state_dict().items():
        tensor.copy_(before[name])
    model.load_weights((key, tensor.clone()) for key, tensor in source.items())
    assert_state_is(pulled)

    plan = plan_loads(model, [ParamMeta(key, t.dtype, tuple(t.shape)) for key, t in source.items()])
    for key, tensor in source.items():
        if key in zeroed:
            continue
        if "query_key_value" in key:  # Bloom's, grouped by head. Only the real load checks ours.
            assert plan.get_dest(key) is None, key
            continue
        ours = [moves(box_of(p), p.tensor, tensor.shape) for p in traced.parts if p.key == key]
        theirs = [
            moves(tuple(slice(*side) for side in box), view, tensor.shape)
            for box, view in plan.get_dest(key)
        ]
        assert torch.equal(in_order(ours), in_order(theirs)), key
        assert (key in traced.ignored) == (not theirs), key


@torch.no_grad()
def run_rank(rank, size, folders, rendezvous):
    """Builds the models as a worker does, with no engine around them."""
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.model_executor.model_loader import get_model

    for folder in folders:
        config = EngineArgs(
            str(folder),
            dtype="float32",
            load_format="dummy",
            enforce_eager=True,
            skip_tokenizer_init=True,
            max_model_len=96,
            tensor_parallel_size=size,
            weight_transfer_config={"backend": "shardwire"},
        ).create_engine_config()
        with set_current_vllm_config(config):
            if not torch.distributed.is_initialized():
                init_distributed_environment(size, rank, f"file://{rendezvous}", rank, "gloo")
                ensure_model_parallel_initialized(size, 1)
            try:
                check_model(
                    get_model(vllm_config=config), load_file(folder / "model.safetensors"), rank
                )
            except Exception as error:
                raise AssertionError(f"{folder.name} on rank {rank}") from error


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    saved = []
    for model_type in MODELS:
        model = tiny(model_type)
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter)
        saved.append(tmp_path_factory.mktemp(model_type))
        model.save_pretrained(saved[-1])
    return saved


@pytest.mark.parametrize("size", [1, 2])
def test_every_element_goes_where_vllm_puts_it(folders, tmp_path, size):
    torch.multiprocessing.spawn(run_rank, (size, folders, tmp_path / "rendezvous"), size)
