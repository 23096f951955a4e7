"""Makes SGLang pull weights, as the handler "shardwire" of its `/plugin_weight_update`.

SGLang finds the handler through an entry point, so an engine needs no setting for it.
"""

import json
import sys
from typing import Any

import shardwire as sw
from shardwire.integrations._versions import require_version

__all__ = ["cancel", "commit", "is_staged", "register", "stage", "update"]

_RELEASES = ("1.0",)


def register() -> None:
    """SGLang calls this in each of its processes. If it raises, SGLang logs that and goes on."""
    require_version("sglang", *_RELEASES)
    from shardwire.integrations.sglang import _tokenizer

    _tokenizer.install()
    # Hooks import what they wrap, which would only slow down the other processes.
    if "sglang.srt.managers.scheduler" in sys.modules:
        from shardwire.integrations.sglang._scheduling import install

        install()


def update(
    engine: Any, registry: str, version: int | None = None, **options: Any
) -> list[dict[str, Any]]:
    """Makes an `sglang.Engine` pull `version`, by default the newest. Returns each rank's report.

    The options are `name`, `timeout`, `ignore`, `verify`, `staging_bytes`, `transports` and
    `devices`. A failure raises `sw.Error`, with the engine's message.
    """
    return _send(engine, {"registry": registry, "version": version, **options}, label=version)


def stage(engine: Any, registry: str, version: int | None = None, **options: Any) -> None:
    """Makes an `sglang.Engine` fetch `version` into a copy, while it goes on generating.

    The options are those of `update`, and `memory`.
    """
    _send(engine, {"registry": registry, "version": version, **options, "action": "stage"})


def is_staged(engine: Any) -> bool:
    """Whether all ranks have finished the stage. Raises if it has failed, or if there is none."""
    from shardwire.integrations._stage import all_staged

    return all_staged(_send(engine, {"action": "status"}))


def commit(
    engine: Any, version: int | None = None, *, timeout: float | None = None
) -> list[dict[str, Any]]:
    """Waits for the stage, makes it live, and returns each rank's report.

    With `version` it refuses any other, and sets the engine's `weight_version`.
    """
    payload = {"action": "commit", "version": version, "timeout": timeout}
    return _send(engine, payload, label=version)


def cancel(engine: Any) -> None:
    """Ends the stage, if there is one."""
    _send(engine, {"action": "cancel"})


def _send(engine: Any, payload: dict[str, Any], label: int | None = None) -> list[dict[str, Any]]:
    require_version("sglang", *_RELEASES)
    from sglang.srt.managers.io_struct import PluginWeightUpdateReqInput

    from shardwire.integrations.sglang._request import HANDLER, Request

    Request.parse(payload)
    request = PluginWeightUpdateReqInput(
        handler=HANDLER, payload=payload, weight_version=None if label is None else str(label)
    )
    reply = engine.loop.run_until_complete(engine.tokenizer_manager.plugin_weight_update(request))
    if not reply.success:
        raise sw.Error(reply.message)
    reports: list[dict[str, Any]] = json.loads(reply.message)
    return reports
