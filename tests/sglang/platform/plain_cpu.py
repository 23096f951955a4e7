"""A plug-in that fills two gaps in the plain PyTorch that SGLang runs where it has no kernels."""

import sys


def skip_remote_experts(original, layer, hidden, routing, config):
    """Another rank's expert has the id -1, which only the GPU kernels know to skip."""
    weights, ids, logits = routing
    # One row for each choice, since a row may not name an expert twice.
    singly = (weights * (ids >= 0)).reshape(-1, 1), ids.clamp(min=0).reshape(-1, 1), logits
    outputs = original(layer, hidden.repeat_interleave(ids.shape[1], 0), singly, config)
    return outputs.view(*ids.shape, -1).sum(1)


def register():
    if "sglang.srt.managers.scheduler" not in sys.modules:
        return
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    # The plain attention can run only the absorbed form of MLA.
    absorbed = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: absorbed)
    experts = "sglang.srt.layers.moe.fused_moe_native.moe_forward_native"
    HookRegistry.register(experts, skip_remote_experts, HookType.AROUND)
