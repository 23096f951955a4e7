"""Stands in for SGLang's compiled kernels. On a CPU without AMX it imports them, and calls none."""

import torch

# A CUDA build of torch names CUDA as its accelerator even where there is no GPU to wait for.
torch.cuda.synchronize = lambda device=None: None


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"the kernel {name} has no stand-in")

    return missing
