"""DeepSpeed's ZeRO-3, as a trainer and as a worker."""

import pytest
import torch
import torch.distributed as dist
from zero3 import zero3_engine

import shardwire as sw
from pretrained import TOKENS, assert_published, checkpoint_of, no_gather, tiny_model
from tensors import identical


def train_and_publish(address, family):
    engine, whole = zero3_engine(tiny_model(family)), tiny_model(family)
    from deepspeed import zero

    with sw.Volume(address) as volume, sw.Client(address) as client:
        with pytest.raises(sw.InvalidArgument, match=r"is empty.*ZeRO-3"):
            volume.share("m", engine.state_dict())
        with no_gather():
            share = volume.share("m", engine, rank=dist.get_rank(), world_size=4)
        for version in (1, 2, 3):
            engine.backward(engine(TOKENS, labels=TOKENS).loss)
            with share.update(version):
                engine.step()
            before = whole.lm_head.weight.clone()
            with zero.GatheredParameters(list(engine.parameters())):
                whole.load_state_dict(engine.module.state_dict())
            assert not identical(whole.lm_head.weight, before)
            assert_published(client, "m", checkpoint_of(whole))
            dist.barrier()

        head = engine.module.lm_head.weight.ds_tensor
        share.publish(4)
        head.data = torch.ones_like(head)  # As offloading moves a partition.
        with no_gather():
            share.publish(5)
        dist.barrier()
        assert client.get("m/lm_head.weight").eq(1).all()
        dist.barrier()


@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3_vl_moe"])
def test_a_trainer_publishes_its_checkpoint_with_no_gather(ranks, registry, family):
    ranks.run(train_and_publish, registry.address, family)


def follow(address):
    engine = zero3_engine(tiny_model("qwen3_moe", seed=9))
    engine.eval()
    with sw.Client(address) as client, torch.no_grad():
        policy = client.subscribe("m", engine)
        for version in (1, 2):
            engine(TOKENS)
            policy.pull(version=version)
            wanted = tiny_model("qwen3_moe", seed=version)(TOKENS).logits
            assert torch.allclose(engine(TOKENS).logits, wanted, atol=1e-6)


def test_a_worker_computes_with_what_it_pulled(ranks, registry, volume):
    trainer = tiny_model("qwen3_moe")
    share = volume.share("m", trainer, copy=True)
    for version in (1, 2):
        trainer.load_state_dict(tiny_model("qwen3_moe", seed=version).state_dict())
        share.publish(version)
    ranks.run(follow, registry.address)
