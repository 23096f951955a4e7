"""The hooks in SGLang's scheduler.

SGLang's own handlers belong to a hardware platform, and run in a session of three requests between
which it may generate. So this wraps the request itself, and makes it a whole update.
"""

import functools
import json
import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers.io_struct import AbortReq, PluginWeightUpdateReqOutput
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel

import shardwire as sw
from shardwire.integrations._engine import MIXED
from shardwire.integrations.sglang._receiver import Receiver
from shardwire.integrations.sglang._request import HANDLER, Request, is_in_background

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_MANAGER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_OUTSIDE_CACHES = (
    "enable_hicache_storage",
    "enable_lmcache",
    "enable_unified_cache_external_linker",
)

_logger = logging.getLogger("sglang.shardwire")


def _is_mixed(scheduler: Any) -> bool:
    model = scheduler.tp_worker.model_runner.model
    return getattr(model, "_weights_invalid_error", None) == MIXED


def _check_parallelism() -> None:
    """Such ranks get a request at different times, so they cannot agree within it."""
    parallel = get_parallel()
    if parallel.pp_size > 1 or parallel.num_dp_ranks > 1:
        raise sw.Unsupported("shardwire updates no engine with pipeline or data parallelism")


def _check_ready(manager: Any, request: Any) -> None:
    scheduler = manager.scheduler
    if request.selector == "draft":
        raise sw.Unsupported("shardwire updates only the target model, and no draft")
    if any(getattr(scheduler, setting) for setting in _OUTSIDE_CACHES):
        raise sw.Unsupported("a prefix cache outside the engine would outlive the version")
    if refusal := manager._weight_update_error("plugin_weight_update", "target"):
        raise sw.Unsupported(refusal)
    if manager._session is not None:
        raise sw.InvalidArgument("call end_weight_update first: this update is a session by itself")
    if GPU_MEMORY_TYPE_WEIGHTS in manager.offload_tags:
        raise sw.InvalidArgument("the weights are released; call resume_memory_occupation first")
    if is_in_background(request):
        return
    if not manager.is_fully_idle(ignore_waiting=scheduler.pause_state.paused):
        raise sw.InvalidArgument(
            "running requests hold a cache of the old weights; let them finish, or pause "
            "generation with the mode 'retract' or 'abort'"
        )


def _serve(manager: Any, request: Any) -> list[dict[str, Any]]:
    _check_parallelism()
    if HANDLER not in manager._plugin_state:
        flush = functools.partial(manager.flush_cache, empty_cache=False)
        manager._plugin_state[HANDLER] = Receiver(manager.tp_worker.model_runner, flush)
    receiver: Receiver = manager._plugin_state[HANDLER]
    parsed, check = Request.parse(request.payload), lambda: _check_ready(manager, request)
    if is_in_background(request):
        if request.weight_version is not None:
            raise sw.InvalidArgument("give weight_version with the commit, which changes weights")
        return receiver.update_in_background(parsed, check)
    with manager._observe_weight_load("plugin"):
        return receiver.update(parsed, check)


def _update(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    if request.handler != HANDLER:
        return original(manager, request)
    reports, failure = None, None
    try:
        reports = _serve(manager, request)
    except Exception as error:
        _logger.exception("shardwire's update failed")
        failure = f"{type(error).__name__}: {error}"
    # Only the first rank replies, and another may know the cause.
    if failures := dict.fromkeys(filter(None, control_request_all_gather_object(failure))):
        if _is_mixed(manager.scheduler):
            manager.scheduler.abort_request(AbortReq(abort_all=True))
        return PluginWeightUpdateReqOutput(success=False, message=" | ".join(failures))
    manager.record_weight_version_after_update(request.weight_version)
    return PluginWeightUpdateReqOutput(success=True, message=json.dumps(reports))


def _release(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    """A registration would keep the weights' memory from being freed."""
    if HANDLER in manager._plugin_state:
        manager._plugin_state[HANDLER].release()
    return original(manager, request)


def _admit(original: Callable[..., Any], scheduler: Any, request: Any) -> Any:
    """Every request passes here. One that reached the model would end the scheduler."""
    if _is_mixed(scheduler):
        scheduler._abort_unavailable(request, message=MIXED)
        return False
    return original(scheduler, request)


def _end_session(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    """SGLang takes the end of any session for a repair, even of one that loaded nothing."""
    is_empty = manager._session is not None and not manager._session.loaded_weights
    stays_mixed = is_empty and _is_mixed(manager.scheduler)
    reply = original(manager, request)
    if stays_mixed:
        manager.tp_worker.model_runner.model._weights_invalid_error = MIXED
    return reply


def install() -> None:
    HookRegistry.register(f"{_MANAGER}.release_memory_occupation", _release, HookType.AROUND)
    HookRegistry.register(f"{_MANAGER}.end_weight_update", _end_session, HookType.AROUND)
    HookRegistry.register(f"{_MANAGER}.plugin_weight_update", _update, HookType.AROUND)
    HookRegistry.register(f"{_SCHEDULER}._set_or_validate_priority", _admit, HookType.AROUND)
