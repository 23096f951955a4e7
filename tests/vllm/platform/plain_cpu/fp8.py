"""Stand-ins for vLLM's CPU kernel for block FP8, which needs AMX.

vLLM's start would take them for compiled operators, so each worker imports this afterwards.
"""

import torch
from torch.nn import functional
from vllm.model_executor.kernels.linear import CPUFp8BlockLinearKernel


class Extension:
    """For `worker_extension_cls`, which makes each worker import this."""

    def computed_weight(self, name):
        """The transposed weight with which a linear layer multiplies."""
        layer = self.get_model().get_submodule(name)
        return layer.quant_method.apply(layer, torch.eye(layer.weight.shape[1])).tolist()


def pack(weight):
    # Any other order serves, to show an update that does not pack again.
    return weight.view(torch.uint8).flip(0).view(weight.dtype)


def multiply(x, weight, scales, block, bias, dtype, is_packed):
    codes = weight.float().flip(0) if is_packed else weight.float()
    scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return functional.linear(x.float(), codes * scales, bias).to(dtype)


torch.ops._C.convert_weight_packed, torch.ops._C.fp8_scaled_mm_cpu = pack, multiply
CPUFp8BlockLinearKernel.is_supported = classmethod(lambda *_: (True, None))
