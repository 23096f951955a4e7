"""vLLM's weight-transfer back end and load format, both named "shardwire".

vLLM finds them through an entry point, so an engine needs no import of this.
"""

import json
from typing import Any

import shardwire as sw
from shardwire.integrations._versions import require_version

__all__ = ["cancel", "commit", "is_staged", "register", "stage", "update"]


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
    return _write(llm, {"version": version, "timeout": timeout, "lora": lora}, draft=draft)


def stage(
    llm: Any, version: int | None = None, *, timeout: float | None = None, memory: str = "pinned"
) -> None:
    """Makes a `vllm.LLM` fetch `version` into a copy in `memory`, while it goes on generating."""
    info = {"action": "stage", "version": version, "timeout": timeout, "memory": memory}
    llm.update_weights({"update_info": info})


def is_staged(llm: Any) -> bool:
    """Whether all ranks have finished the stage. Raises if it has failed, or if there is none."""
    from shardwire.integrations._stage import all_staged

    return all_staged(llm.collective_rpc("shardwire_status"))


def commit(
    llm: Any, version: int | None = None, *, timeout: float | None = None
) -> list[dict[str, Any]]:
    """Waits for the stage, makes it live, and returns each rank's report.

    With `version` it refuses any other.
    """
    return _write(llm, {"action": "commit", "version": version, "timeout": timeout})


def cancel(llm: Any) -> None:
    """Ends the stage, if there is one."""
    llm.update_weights({"update_info": {"action": "cancel"}})


def _write(llm: Any, info: dict[str, Any], *, draft: bool = False) -> list[dict[str, Any]]:
    (llm.start_draft_weight_update if draft else llm.start_weight_update)()
    llm.update_weights({"update_info": info})
    reports: list[dict[str, Any]] = llm.collective_rpc("shardwire_report")
    llm.finish_weight_update(None if draft else str(reports[0]["version"]))
    return reports
