"""vLLM's weight-transfer back end and load format, both named "shardwire".

vLLM finds them through an entry point, so an engine needs no import of this.
"""

import json
from typing import Any

import shardwire as sw
from shardwire.integrations._versions import require_version

__all__ = ["register", "update"]


def register() -> None:
    """vLLM calls this in each of its processes."""
    try:
        require_version("vllm", "0.36")
    except sw.Unsupported as refusal:
        from shardwire.integrations.vllm._refusal import register_refusal

        register_refusal(refusal)
        return
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    from vllm.model_executor.model_loader import register_model_loader

    from shardwire.integrations.vllm._backend import Backend, Loader
    from shardwire.integrations.vllm._scheduling import install

    WeightTransferEngineFactory.register_engine("shardwire", Backend)
    register_model_loader("shardwire")(Loader)
    install()


def update(
    llm: Any,
    version: int | None = None,
    *,
    timeout: float | None = None,
    draft: bool = False,
    lora: dict[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """Makes a `vllm.LLM` pull `version`, by default the newest, and returns each rank's report.

    With `draft` it updates the draft model, and with `lora` that adapter alone.
    """
    lora = json.loads(json.dumps(lora, default=list))  # peft's configs have sets and enums.
    (llm.start_draft_weight_update if draft else llm.start_weight_update)()
    llm.update_weights({"update_info": {"version": version, "timeout": timeout, "lora": lora}})
    reports: list[dict[str, Any]] = llm.collective_rpc("shardwire_report")
    llm.finish_weight_update(None if draft else str(reports[0]["version"]))
    return reports
