"""verl's manager syncs its FSDP2 trainers to its rollout workers, each a process of a local Ray.

Nothing here imports shardwire: the setting alone must do.
"""

import types

import hydra
import pytest
import ray
import torch
import transformers
from tokenizers import Tokenizer, models
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass

from ray_workers import AS_SHARDS, Replica, RolloutWorker, Trainer


def save_model(folder):
    """Of several buckets. The embedding is larger than one, and verl unstacks the experts."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=5001,
        hidden_size=128,
        moe_intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=4,
        num_experts_per_tok=2,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"end": 0}, unk_token="end"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
    tokenizer.save_pretrained(folder)


def configuration(folder):
    settings = [
        "rollout.checkpoint_engine.backend=shardwire",
        "rollout.checkpoint_engine.update_weights_bucket_megabytes=1",
        "rollout.name=vllm",
        "rollout.tensor_model_parallel_size=1",
        "rollout.log_prob_micro_batch_size_per_gpu=1",
        f"model.path={folder}",
        "model.use_remove_padding=false",
        "actor.strategy=fsdp2",
        "actor.ppo_micro_batch_size_per_gpu=1",
        "actor.optim.lr=0.01",
        "actor.fsdp_config.use_torch_compile=false",
    ]
    added = [
        "model.override_config.attn_implementation=eager",
        "rollout.checkpoint_engine.engine_kwargs.shardwire={timeout:60,transports:[local]}",
    ]
    overrides = [f"actor_rollout_ref.{each}" for each in settings]
    overrides += [f"+actor_rollout_ref.{each}" for each in added]
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", overrides).actor_rollout_ref


def two_of(worker, config):
    pool = RayResourcePool([2], use_gpu=False, max_colocate_count=1)
    made = RayClassWithInitArgs(ray.remote(worker), config)
    return RayWorkerGroup(pool, made, use_gpu=False, device_name="cpu")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model(folder)
    config = configuration(folder)
    rollout = omega_conf_to_dataclass(config.rollout)
    ray.init(
        "local",
        num_cpus=4,
        object_store_memory=200 << 20,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
    )
    try:
        trainers, workers = two_of(Trainer, config), two_of(RolloutWorker, rollout)
        trainers.init_model()
        replicas = [Replica(rank, rollout, None) for rank in range(2)]
        for replica, worker in zip(replicas, workers.workers, strict=True):
            replica.workers = [worker]
        manager = CheckpointEngineManager(rollout.checkpoint_engine, trainers, list(replicas))
        yield types.SimpleNamespace(trainers=trainers, replicas=replicas, manager=manager)
    finally:
        ray.shutdown()


def weights_of(replica):
    return ray.get(replica.workers[0].weights.remote())


def assert_equal(weights, expected):
    assert list(weights) == list(expected)
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_workers_follow_the_trainers_whatever_the_step_is_called(job):
    head = torch.zeros(())
    for step in (0, 1, 1, None):
        metrics = job.manager.update_weights(step)
        expected = job.trainers.exported()[0]
        assert "model.layers.1.mlp.experts.3.up_proj.weight" in expected
        assert not torch.equal(head, head := expected["lm_head.weight"])
        for replica in job.replicas:
            assert_equal(weights_of(replica), expected)
        assert metrics["shardwire/bytes"] == sum(each.nbytes for each in expected.values())
        job.trainers.step()


def test_dtensors_are_published_without_a_gather(job):
    job.trainers.step()
    job.manager.update_weights(AS_SHARDS)
    for replica in job.replicas:
        assert_equal(weights_of(replica), job.trainers.gathered()[0])


def test_a_replica_leaves_and_comes_back(job):
    stays, leaves = job.replicas
    job.manager.update_weights(5)
    old = job.trainers.exported()[0]
    job.trainers.step()
    new = job.trainers.exported()[0]

    job.manager.remove_replicas([leaves])
    job.manager.update_weights(6)
    assert_equal(weights_of(stays), new)
    assert_equal(weights_of(leaves), old)

    job.manager.add_replicas([leaves])
    job.manager.update_weights(6)
    assert_equal(weights_of(leaves), new)
