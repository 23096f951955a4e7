"""Starts DeepSpeed's ZeRO-3 on the ranks of a gloo job."""

import os
from unittest import mock

import torch
import torch.distributed as dist


def zero3_engine(model):
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": 3,
            "stage3_param_persistence_threshold": 20,  # The norms stay gathered.
            "reduce_bucket_size": 10_000,
        },
    }
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.1)
    # Without its shared-memory collectives, which it would compile first, it uses gloo's.
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
