"""A worker reads a model's live names or its checkpoint's, whichever are published."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

import shardwire as sw
from pretrained import FAMILIES, assert_same, checkpoint_of, sharded_model, tiny_model
from tensors import identical, numbered

GATE_UP, DOWN = numbered(6, 10, 8), numbered(6, 8, 5, start=1000)
STACKED = {"mlp.experts.gate_up_proj": GATE_UP, "mlp.experts.down_proj": DOWN}
SEPARATE = {
    f"mlp.experts.{expert}.{name}_proj.weight": tensor[expert]
    for expert in range(6)
    for name, tensor in {"gate": GATE_UP[:, :5], "up": GATE_UP[:, 5:], "down": DOWN}.items()
}


def zeros(state):
    return {key: torch.zeros_like(tensor) for key, tensor in state.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_module_follows_whichever_names_are_published(volume, client, family):
    worker = tiny_model(family)
    policy = client.subscribe("m", worker)
    forms = [lambda model: model, lambda model: model.state_dict(), checkpoint_of]
    for seed, form in enumerate(forms, 1):
        trainer = tiny_model(family, seed)
        with volume.share("m", form(trainer)) as share:
            share.publish(seed)
            assert policy.pull(version=seed).unread_keys == ()
        assert_same(worker.state_dict(), trainer.state_dict())


def test_a_module_that_was_loaded_from_live_names_reads_the_checkpoints(volume, client):
    trainer, worker = tiny_model("mixtral"), tiny_model("mixtral", 1)
    worker._weight_conversions = []  # As from_pretrained leaves it if it had nothing to convert.
    volume.share("m", trainer).publish(1)
    client.subscribe("m", lambda: worker).pull()
    assert_same(worker.state_dict(), trainer.state_dict())


@pytest.mark.parametrize("swap", [True, False])
def test_a_module_reads_experts_that_a_checkpoint_may_have_transposed(volume, client, swap):
    state, worker = tiny_model("qwen3_vl_moe").state_dict(), tiny_model("qwen3_vl_moe", 1)
    volume.share(
        "m", {k: t.mT if swap and ".experts." in k else t for k, t in state.items()}
    ).publish(1)
    client.subscribe("m", worker).pull()
    assert_same(worker.state_dict(), state)


def test_a_module_is_told_which_of_the_checkpoints_keys_is_missing(volume, client):
    saved, key = (
        checkpoint_of(tiny_model("qwen3_moe")),
        "model.layers.1.mlp.experts.5.up_proj.weight",
    )
    del saved[key]
    volume.share("m", saved).publish(1)
    with pytest.raises(sw.KeyNotFound, match=key):
        client.subscribe("m", tiny_model("qwen3_moe")).pull()


def follow_with_shards(address, dim):
    worker = sharded_model(tiny_model("mixtral", 1), dim)
    with sw.Client(address) as client:
        client.subscribe("m", worker).pull()
    got = {key: tensor.full_tensor() for key, tensor in worker.state_dict().items()}
    assert_same(got, tiny_model("mixtral").state_dict())
    dist.barrier()


@pytest.mark.parametrize("dim", [0, 2])
def test_an_fsdp_worker_reads_a_checkpoint(ranks, registry, volume, dim):
    volume.share("m", tiny_model("mixtral")).publish(1)
    ranks.run(follow_with_shards, registry.address, dim)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3"])
def test_a_state_dict_reads_a_model_with_experts(volume, client, family):
    trainer = tiny_model(family)
    volume.share("m", trainer).publish(1)
    state = zeros(trainer.state_dict())
    assert client.subscribe("m", state).pull().unread_keys == ()
    assert_same(state, trainer.state_dict())


@pytest.mark.parametrize(("source", "wanted"), [(SEPARATE, STACKED), (STACKED, SEPARATE)])
def test_experts_are_stacked_and_unstacked(volume, client, source, wanted):
    volume.share("m", {f"module.{key}": tensor for key, tensor in source.items()}).publish(1)
    tensors, later = zeros(wanted), zeros(wanted)
    arrays = {key: np.zeros(tensor.shape[::-1], np.float32).T for key, tensor in wanted.items()}
    for destinations in (tensors, arrays, lambda: later):
        assert client.subscribe("m", destinations).pull().unread_keys == ()
    assert_same(tensors, wanted)
    assert_same(later, wanted)
    assert_same({key: torch.from_numpy(array) for key, array in arrays.items()}, wanted)


@pytest.mark.parametrize(
    "held",
    [
        sw.Slice((1, 3, 2), (4, 5, 3)),
        sw.FlatSlice(13, 411),
        sw.FlatSlice(81, 83),
        sw.MeshSlice((4,), ["S(0)"], (2,)),
        sw.MeshSlice((2, 3), ["S(1)", "S(-1)"], (1, 2)),
        sw.MeshSlice((2, 2), ["S(1)", "S(1)"], (1, 0)),
        sw.MeshSlice((2, 2), ["SS(1,2)", "S(1)"], (1, 0)),
        sw.MeshSlice((2, 2), ["R", "SS(1,2)"], (0, 1)),
        sw.MeshSlice((2, 2), ["SS(0,3)", "SS(1,4)"], (1, 0)),
    ],
    ids=str,
)
def test_any_slice_of_the_stack_is_what_the_engine_would_cut(volume, client, held):
    volume.share("separate", SEPARATE).publish(1)
    volume.share("stacked", STACKED).publish(1)
    got, wanted = torch.zeros(2, *sw.local_shape(held, GATE_UP.shape))
    client.subscribe("separate", sw.Part("mlp.experts.gate_up_proj", got, held)).pull()
    client.subscribe("stacked", sw.Part("mlp.experts.gate_up_proj", wanted, held)).pull()
    assert wanted.numel() > 0
    assert identical(got, wanted)


def test_a_slice_of_one_expert_is_read_from_the_stack(volume, client):
    volume.share("m", STACKED).publish(1)
    got = torch.zeros(2, 8)
    part = sw.Part("mlp.experts.4.up_proj.weight", got, sw.Slice((3, 0), (2, 8)), (5, 8))
    client.subscribe("m", part).pull()
    assert identical(got, GATE_UP[4, 8:])


@pytest.mark.parametrize(
    ("source", "wanted", "error", "message"),
    [
        (SEPARATE, {k: t.mT for k, t in STACKED.items()}, sw.InvalidArgument, "stack to"),
        (SEPARATE, {k: t[:4] for k, t in STACKED.items()}, sw.InvalidArgument, "stack to"),
        ({k: t.mT for k, t in STACKED.items()}, SEPARATE, sw.InvalidArgument, "which are not"),
        ({k: t[:4] for k, t in STACKED.items()}, SEPARATE, sw.InvalidArgument, "has 4 experts"),
        (dict(list(SEPARATE.items())[:-3]), STACKED, sw.KeyNotFound, r"experts\.5\.up_proj"),
    ],
)
def test_experts_that_do_not_fit_are_refused(volume, client, source, wanted, error, message):
    volume.share("m", source).publish(1)
    with pytest.raises(error, match=message):
        client.subscribe("m", zeros(wanted)).pull()
