"""Keeps vLLM's scheduler in step with the weights.

A back end lives in the workers, but caches and requests live in the engine core, which vLLM gives
it no way to reach. So this wraps three of the core's methods. They behave as before in an engine
that does not use shardwire.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from vllm.v1.engine import FinishReason, RequestError
from vllm.v1.engine.core import DPEngineCoreProc, EngineCore, EngineCoreProc
from vllm.v1.request import RequestStatus
from vllm.v1.worker.worker_base import WorkerBase

import shardwire as sw
from shardwire.integrations._engine import MIXED
from shardwire.integrations.vllm._settings import BACKGROUND_ACTIONS

_STARTS = ("start_weight_update", "start_draft_weight_update")
_WRITES = ("update_weights", "reload_weights")


def _receivers(worker: Any) -> Iterator[Any]:
    for model in (worker.get_model(), worker.get_draft_model()):
        if (receiver := getattr(model, "_shardwire", None)) is not None:
            yield receiver


def shardwire_report(worker: Any) -> dict[str, Any] | None:
    """For `collective_rpc`: what this rank's last update moved."""
    return getattr(worker.weight_transfer_engine, "report", None)


def shardwire_status(worker: Any) -> dict[str, Any]:
    """For `collective_rpc`: how far this rank's stage is."""
    receiver = getattr(worker.get_model(), "_shardwire", None)
    return {"state": "none"} if receiver is None else dict(receiver.stage.status())


def shardwire_in_background(worker: Any, update_info: dict[str, Any]) -> None:
    worker.weight_transfer_engine.update_in_background(update_info)


def shardwire_attach(worker: Any) -> None:
    if hasattr(worker.weight_transfer_engine, "worker"):
        worker.weight_transfer_engine.worker = worker


def shardwire_release(worker: Any) -> None:
    for receiver in _receivers(worker):
        receiver.release()


def shardwire_is_whole(worker: Any, has_reloaded: bool) -> bool:
    """Of the target model and its adapters. They check every token that a draft proposes."""
    receiver = getattr(worker.get_model(), "_shardwire", None)
    if receiver is not None and has_reloaded:
        receiver.is_whole = True
    adapters = getattr(worker.weight_transfer_engine, "adapters", None)
    return (receiver is None or receiver.is_whole) and (adapters is None or not adapters.mixed)


def shardwire_discard(worker: Any) -> None:
    from shardwire.integrations.vllm._receiver import receiver_of

    receiver_of(worker.get_model(), worker.model_config, worker.vllm_config).is_whole = False


def _has_backend(core: Any) -> bool:
    transfer = core.vllm_config.weight_transfer_config
    return transfer is not None and transfer.backend == "shardwire"


def _uses_shardwire(core: Any) -> bool:
    return _has_backend(core) or core.vllm_config.load_config.load_format == "shardwire"


def _refuse(core: Any, request: Any) -> None:
    if not isinstance(core, EngineCoreProc):
        raise sw.Incomplete(MIXED)
    core._send_finish_outputs_to_client(
        [request.request_id],
        request.client_index,
        FinishReason.ERROR,
        RequestError(code="weights_incomplete", message=MIXED),
    )


def _background_info(
    timeout: Any = None, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> Any:
    """From the arguments of `collective_rpc`: the `update_info`, if it leaves the weights alone."""
    info = args[0] if args else (kwargs or {}).get("update_info")
    return info if isinstance(info, Mapping) and info.get("action") in BACKGROUND_ACTIONS else None


def _collective_rpc(
    call: Callable[..., Any], core: Any, method: Any, *rest: Any, **more: Any
) -> Any:
    on_workers = core.model_executor.collective_rpc
    if method not in _STARTS + _WRITES or not _uses_shardwire(core):
        return call(core, method, *rest, **more)
    if "weights" in core.model_executor.sleeping_tags:
        raise sw.InvalidArgument('the weights are asleep; call wake_up(["weights"]) first')
    is_ours = method == "update_weights" and _has_backend(core)
    # vLLM's session would lend out the KV cache, which the running requests still need.
    if is_ours and (info := _background_info(*rest, **more)):
        return on_workers("shardwire_in_background", args=(info,))
    # One engine would wait for the others in the update, and they for it in their next step.
    if isinstance(core, DPEngineCoreProc) and not core.is_scheduler_paused():
        raise sw.InvalidArgument(
            "engines that share experts step together, so pause them first: POST /pause, or "
            "sleep(level=0)"
        )
    if method in _STARTS:
        on_workers("shardwire_attach")
        return call(core, method, *rest, **more)
    if not is_ours:
        on_workers("shardwire_release")
    has_succeeded = False
    try:
        results = call(core, method, *rest, **more)
        has_succeeded = True
        return results
    finally:
        core._shardwire_refuses = True
        is_whole = all(on_workers("shardwire_is_whole", args=(has_succeeded and not is_ours,)))
        if not is_whole:
            ended = core.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
            if isinstance(core, EngineCoreProc):
                core._send_abort_outputs(ended)
        # This also makes running requests compute their past tokens again.
        core._reset_caches(reset_mm_cache=False)
        core._shardwire_refuses = not is_whole


def _add_request(call: Callable[..., Any], core: Any, request: Any, *rest: Any, **more: Any) -> Any:
    if getattr(core, "_shardwire_refuses", False):
        return _refuse(core, request)
    return call(core, request, *rest, **more)


def _sleep(call: Callable[..., Any], core: Any, level: int = 1, *rest: Any, **more: Any) -> Any:
    if level >= 1 and _uses_shardwire(core):
        core.model_executor.collective_rpc("shardwire_release")
        if level >= 2:
            core.model_executor.collective_rpc("shardwire_discard")
    return call(core, level, *rest, **more)


def _wrap(name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(EngineCore, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(EngineCore, name, wrapped)


def install() -> None:
    for method in (
        shardwire_report,
        shardwire_status,
        shardwire_in_background,
        shardwire_attach,
        shardwire_release,
        shardwire_is_whole,
        shardwire_discard,
    ):
        setattr(WorkerBase, method.__name__, method)
    _wrap("collective_rpc", _collective_rpc)
    _wrap("add_request", _add_request)
    _wrap("sleep", _sleep)
