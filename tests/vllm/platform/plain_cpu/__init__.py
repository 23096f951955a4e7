"""A vLLM platform that runs its makers' CUDA wheel on a host with no GPU.

Plain PyTorch stands in for the compiled kernels. The models, loaders, workers and scheduler are
vLLM's own.
"""


def choose():
    return "plain_cpu.platform.PlainCpu"
