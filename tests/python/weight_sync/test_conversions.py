"""Each kind of transformers' conversion rules, on each kind of shard."""

import pytest
import torch

import shardwire as sw
from pretrained import assert_published, assert_same, checkpoint_of, tiny_model
from shardwire._checkpoints._naming import Naming

KINDS = ["fused", "rotated", "interleaved", "interleaved and fused", "transposed", "split dims"]


def converting(kind, seed=0):
    """A Llama that saves as if it had been loaded from a checkpoint that needed this rule."""
    from transformers import core_model_loading as rules

    qkv, mlp = ["q_proj.weight", "k_proj.weight", "v_proj.weight"], ["gate_proj", "up_proj"]
    rule = {
        "fused": ("qkv.weight", qkv, [rules.Split(0)]),
        "rotated": ("wq.weight", qkv[0], [rules.PermuteForRope()]),
        "rotated under one name": (qkv[0], qkv[0], [rules.PermuteForRope()]),
        "interleaved": ("w2", "down_proj", [rules.Interleave(1)]),
        "interleaved and fused": ("w13", mlp, [rules.Interleave(0), rules.Chunk(0)]),
        "transposed": ("up_proj", "up_proj", [rules.Transpose()]),
        "split dims": ("conv", "down_proj", [rules.Conv3dToLinear(3, (2, 2, 2))]),
    }[kind]
    model = tiny_model("llama", seed)
    model._weight_conversions = [rules.WeightConverter(*rule)]
    return model


def shards_of(model, how, rank):
    for key, tensor in model.state_dict().items():
        if how == "flat":
            start, stop = (tensor.numel() * each // 7 for each in [(0, 1), (1, 5), (5, 7)][rank])
            yield sw.Part(key, tensor.view(-1)[start:stop], sw.FlatSlice(start, stop), tensor.shape)
        else:
            dim = min(how, tensor.dim() - 1)
            held = sw.MeshSlice((3,), [f"S({dim})"], (rank,))
            yield sw.Part(key, tensor.chunk(3, dim)[rank], held, tensor.shape)


@pytest.mark.parametrize("kind", KINDS)
def test_a_rule_is_followed_in_both_directions(volume, client, kind):
    trainer, worker = converting(kind), converting(kind, 1)
    volume.share("m", trainer).publish(1)
    assert_published(client, "m", checkpoint_of(trainer))
    client.subscribe("m", worker).pull()
    assert_same(worker.state_dict(), trainer.state_dict())


@pytest.mark.parametrize("kind", KINDS)
def test_a_rule_is_followed_on_shards(new_volume, client, kind):
    model, volumes = converting(kind), [new_volume() for _ in range(3)]
    for how in (0, 1, "flat"):
        for rank, volume in enumerate(volumes):
            parts = Naming().apply(model, list(shards_of(model, how, rank)))
            volume.share(str(how), parts, rank=rank, world_size=3).publish(1)
        assert_published(client, str(how), checkpoint_of(model))


def saving_with(function, seed=0):
    from transformers import core_model_loading as rules

    class Operation(rules.ConversionOps):
        reverse_op = property(lambda self: self)

        def convert(self, tensors, target_patterns, **_):
            ((tensor,),) = tensors.values()
            return {target_patterns[0]: function(tensor)}

    model = tiny_model("llama", seed)
    model._weight_conversions = [rules.WeightConverter("out", "o_proj", [Operation()])]
    return model


@pytest.mark.parametrize(
    "function",
    [
        lambda t: torch.cat([t, t.new_zeros(3, 16)]),
        lambda t: torch.stack([t[:, 1::2], t[:, ::2]], -1).flatten(1),
        lambda t: t.unflatten(0, (4, 4))[:, [3, 0, 2, 1]].flatten(0, 1),
    ],
    ids=["padded", "swapped", "indexed"],
)
def test_a_models_own_rule_is_followed(volume, client, function):
    trainer, worker = saving_with(function), saving_with(function, 1)
    volume.share("m", trainer).publish(1)
    assert_published(client, "m", checkpoint_of(trainer))
    client.subscribe("m", worker).pull()
    assert_same(worker.state_dict(), trainer.state_dict())


@pytest.mark.parametrize(
    "function",
    [lambda t: t - 1, lambda t: t.half(), lambda t: t[1:], lambda t: torch.cat([t[:8], t[:8]])],
    ids=["computed", "cast", "cut", "half twice"],
)
def test_a_rule_that_gives_no_views_is_refused(volume, client, function):
    trainer, worker = saving_with(function), saving_with(function, 1)
    with pytest.raises(sw.Unsupported, match=r"not made of views.*state_dict\(\)"):
        volume.share("m", trainer)
    volume.share("m", trainer.state_dict()).publish(1)
    client.subscribe("m", worker).pull()
    assert_same(worker.state_dict(), trainer.state_dict())


def test_a_worker_does_not_guess_a_layout_that_the_keys_do_not_tell(volume, client):
    volume.share("m", converting("rotated under one name").state_dict()).publish(1)
    with pytest.raises(sw.InvalidArgument, match=r"q_proj.*do not tell"):
        client.subscribe("m", converting("rotated under one name")).pull()
