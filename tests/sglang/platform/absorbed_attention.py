"""With no GPU kernel, SGLang's plain attention can run only the absorbed form of MLA."""

import sys


def register():
    if "sglang.srt.managers.scheduler" in sys.modules:
        from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

        absorbed = handlers.AttnForwardMethod.MLA
        handlers.AttentionBackendRegistry.register("torch_native", lambda *_: absorbed)
