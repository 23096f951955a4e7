"""Makes SGLang pull weights, as the handler "shardwire" of its `/plugin_weight_update`.

SGLang finds the handler through an entry point, so an engine needs no setting for it.
"""

import json
import sys
from typing import Any

import shardwire as sw
from shardwire.integrations._versions import require_version

__all__ = ["register", "update"]

_RELEASES = ("1.0",)


def register() -> None:
    """SGLang calls this in each of its processes. If it raises, SGLang logs that and goes on."""
    require_version("sglang", *_RELEASES)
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
    require_version("sglang", *_RELEASES)
    from sglang.srt.managers.io_struct import PluginWeightUpdateReqInput

    from shardwire.integrations.sglang._request import HANDLER, Request

    payload = {"registry": registry, "version": version, **options}
    Request.parse(payload)
    request = PluginWeightUpdateReqInput(
        handler=HANDLER, payload=payload, weight_version=None if version is None else str(version)
    )
    reply = engine.loop.run_until_complete(engine.tokenizer_manager.plugin_weight_update(request))
    if not reply.success:
        raise sw.Error(reply.message)
    reports: list[dict[str, Any]] = json.loads(reply.message)
    return reports
