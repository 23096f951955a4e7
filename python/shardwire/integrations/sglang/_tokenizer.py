"""The hook in SGLang's tokenizer manager, through which every request enters."""

from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from shardwire.integrations.sglang._request import is_in_background

_MANAGER = "sglang.srt.managers.tokenizer_control_mixin.TokenizerControlMixin"


async def _send(original: Callable[..., Any], manager: Any, send: Any, request: Any) -> Any:
    """For any other update, SGLang holds back new requests and waits for the running ones."""
    if is_in_background(request):
        return await send(request)
    return await original(manager, send, request)


def install() -> None:
    HookRegistry.register(f"{_MANAGER}._weight_update_session_replies", _send, HookType.AROUND)
