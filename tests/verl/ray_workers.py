"""verl's own workers, with what a test needs to see into them, and with no inference server."""

import asyncio
import importlib.util
import os
from pathlib import Path
from unittest import mock

import torch
import verl
from torch.distributed.tensor import DTensor
from verl.checkpoint_engine import CheckpointEngineWorker
from verl.single_controller.base.decorator import Dispatch, register
from verl.utils.distributed import initialize_global_process_group_ray
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout import RolloutReplica

AS_SHARDS = -1
"""The step at which a Trainer sends its DTensors, as a user's own worker class might."""


def vllm_hand_over():
    """verl's module that takes weights on to a vLLM worker. Its package would import vLLM."""
    path = Path(verl.__file__).parent / "workers/rollout/vllm_rollout/bucketed_weight_transfer.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Trainer(ActorRolloutRefWorker):
    def __init__(self, config):
        initialize_global_process_group_ray(backend="gloo")
        super().__init__(config, role="actor")

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def step(self):
        engine, tokens = self.actor.engine, torch.randint(100, (2, 8))
        engine.module(input_ids=tokens, labels=tokens).loss.backward()
        engine.optimizer.step()
        engine.optimizer.zero_grad()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def exported(self):
        return dict(self.actor.engine.get_per_tensor_param()[0])

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def gathered(self):
        state = self.actor.engine.module.state_dict()
        return {name: tensor.full_tensor() for name, tensor in state.items()}

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps=None, mode="auto"):
        if global_steps != AS_SHARDS:
            return await super().update_weights(global_steps, mode)
        shards = self.actor.engine.module.state_dict().items()
        with mock.patch.object(DTensor, "redistribute", side_effect=AssertionError("a gather")):
            return await self.checkpoint_engine.send_weights(shards)


class ServerAdapter:
    """Hands the weights over as verl's adapter for vLLM does, but to a dict."""

    async def update_weights(self, weights, global_steps, wire_format):
        assert wire_format == "named_tensors"
        self.weights = {}

        def load(bucket, is_last):
            self.weights |= {name: tensor.clone() for name, tensor in bucket}

        module, address = vllm_hand_over(), f"inproc://{os.urandom(8).hex()}"
        sender = module.BucketedWeightSender(address, bucket_size_mb=8, use_shm=True)
        receiver = module.BucketedWeightReceiver(address, torch.device("cpu"), use_shm=True)
        loaded = asyncio.get_running_loop().run_in_executor(None, receiver.receive_weights, load)
        await sender.async_send_weights(weights)
        await loaded


class RolloutWorker(CheckpointEngineWorker):
    def __init__(self, config):
        super().__init__(config, model_config=None, server_adapter=ServerAdapter())

    def weights(self):
        return self.server_adapter.weights


class Replica(RolloutReplica):
    async def launch_servers(self):
        raise NotImplementedError
