"""The uneven collectives that data-parallel experts need, and vLLM has only for GPUs."""

import torch
import torch.distributed as dist


def all_gatherv(self, tensors, dim=0, sizes=None):
    if isinstance(tensors, list):
        return [all_gatherv(self, each, dim) for each in tensors]
    gathered = [None] * self.world_size
    dist.all_gather_object(gathered, tensors, group=self.cpu_group)
    return torch.cat(gathered, dim)


def reduce_scatterv(self, tensor, dim=-1, sizes=None):
    total = tensor.clone()
    dist.all_reduce(total, group=self.cpu_group)
    parts = total.chunk(self.world_size, dim) if sizes is None else total.split(sizes, dim)
    return parts[self.rank_in_group]


def install():
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
