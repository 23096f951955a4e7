"""Pulls versions into one vLLM model. Each update is a whole reload, from start to finish."""

import contextlib
import functools
import time
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from vllm.distributed.parallel_state import get_tp_group, get_world_group
from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.reload.direct import loadable_tensors, reloads_directly
from vllm.platforms import current_platform

import shardwire as sw
from shardwire.integrations._engine import Ranks, summary_of
from shardwire.integrations._stage import NEEDS_UPDATE, Stage
from shardwire.integrations.vllm._parameters import RequiredParameters
from shardwire.integrations.vllm._plan import Plan, can_trace
from shardwire.integrations.vllm._settings import Settings, Update
from shardwire.integrations.vllm._vocabulary import Vocabulary

_logger = init_logger("vllm.shardwire")


def connect(settings: Settings) -> sw.Client:
    return sw.Client(
        settings.registry,
        transports=settings.transports,
        devices=settings.devices,
        listen=settings.listen,
    )


@functools.cache
def ranks_of(coordinator: Any) -> Ranks:
    return Ranks(coordinator.ranks)


def synchronize(device: torch.device) -> None:
    """A GPU reports a failed write only now."""
    if device.type != "cpu":
        torch.accelerator.synchronize()


def logged_summary(report: sw.Report, began: float) -> dict[str, Any]:
    summary = summary_of(report, began)
    _logger.info(
        "shardwire took version %d in %.3f s: %.1f MiB, %.1f%% of it direct, as %.1f MiB by %s",
        report.version,
        summary["seconds"],
        report.useful_bytes / 2**20,
        100 * summary["direct_share"],
        report.wire_bytes / 2**20,
        report.transport,
    )
    return summary


def _refuse_cpu_experts(model: Any) -> None:
    if not current_platform.is_cpu() or not type(current_platform).__module__.startswith("vllm."):
        return
    if any(hasattr(layer, "w13_weight") for layer in model.modules()):
        raise sw.Unsupported(
            "vLLM's CPU kernels pack a model's experts only as it starts, so they would misread "
            "any update; use a GPU"
        )


def _addresses(model: Any) -> list[int]:
    return [tensor.untyped_storage().data_ptr() for _, tensor in loadable_tensors(model)]


def _layouts(model: Any) -> list[object]:
    return [(t.shape, t.stride(), t.dtype, t.data_ptr()) for _, t in loadable_tensors(model)]


class Receiver:
    def __init__(self, model: Any, model_config: Any, vllm_config: Any) -> None:
        self.is_whole = True
        """The model holds one version, in the form that it computes with."""
        self.settings: Settings | None = None
        self.target: Any = None
        """Of a draft, once vLLM may have given it some of that model's tensors."""
        self._model, self._model_config = model, model_config
        self._device = vllm_config.device_config.device
        speculation = vllm_config.speculative_config
        self.is_draft = speculation is not None and speculation.draft_model_config is model_config
        self._is_add_on = self.is_draft and speculation.method != "draft_model"
        self._is_in_target = self.is_draft and speculation.method == "mtp"
        # Only the last pipeline stage has a draft.
        self.ranks = ranks_of(get_tp_group() if self.is_draft else get_world_group())
        self.stage = Stage(self.ranks)
        self._client: sw.Client | None = None
        self._subscription: sw.Subscription | None = None
        self._plan: Plan | None = None
        self._planned_addresses: list[int] = []
        self._unread: tuple[str, ...] = ()
        self._is_reloading = False
        self._has_updated = False
        """With these settings. It is the same on all ranks."""

    def configure(self, settings: Settings) -> None:
        if settings != self.settings:
            self.close()
            self.settings = settings

    def release(self) -> None:
        """Stops serving the weights, and lets go of their memory. The next update binds again."""
        self.stage.cancel()
        if self._subscription is not None:
            self._subscription.release()

    def close(self) -> None:
        self.stage.cancel()
        if self._client is not None:
            self._client.close()
        self._client = self._subscription = self._plan = None
        self._has_updated = False

    def start_stage(self, update: Update) -> None:
        if not self._has_updated:
            raise sw.InvalidArgument(NEEDS_UPDATE)
        assert self.settings is not None
        self._forget_moved_memory()
        self.stage.start(
            self._subscription or self._subscribe(self.settings),
            version=update.version,
            timeout=update.timeout,
            verify=self.settings.verify,
            memory=update.memory,
        )

    @torch.no_grad()
    def update(self, update: Update) -> dict[str, Any]:
        began = time.perf_counter()
        try:
            with self.ranks.together():
                self._forget_moved_memory()
                report = self._commit(update) if update.action == "commit" else self._pull(update)
                self._finish()
        except BaseException:
            self._abandon()
            raise
        self.is_whole = self._has_updated = True
        self._forget_moved_memory()
        return logged_summary(report, began)

    def _pull(self, update: Update) -> sw.Report:
        assert self.settings is not None
        self.stage.cancel()
        subscription = self._subscription or self._subscribe(self.settings)
        subscription.retract()  # Starting a reload may already change the weights.
        self.ranks.gather(None)  # A rank that has failed would be waited for in the pull.
        return subscription.pull(
            version=update.version,
            group=self.ranks.group,
            verify=self.settings.verify,
            timeout=update.timeout,
        )

    def _commit(self, update: Update) -> sw.Report:
        report = self.stage.wait(update.version, update.timeout)
        self.stage.commit()
        return report

    def _share_name(self, settings: Settings) -> str:
        if not self.is_draft or (settings.draft_name is None and self._is_in_target):
            return settings.name
        if settings.draft_name is None:
            raise sw.InvalidArgument("give `draft_name`, the share that holds the draft model")
        return settings.draft_name

    def _subscribe(self, settings: Settings) -> sw.Subscription:
        _refuse_cpu_experts(self._model)
        self._client = self._client or connect(settings)
        self._subscription = self._client.subscribe(
            self._share_name(settings),
            sw.ForKeys(self._choose),
            reshare=settings.reshare,
            cast=True,
            load=lambda group: self._planned.load(group),
            staging_bytes=settings.staging_bytes,
            before_write=self._start,
        )
        return self._subscription

    @property
    def _planned(self) -> Plan:
        assert self._plan is not None
        return self._plan

    def _forget_moved_memory(self) -> None:
        if self._plan is None or not reloads_directly(self._model):
            return
        if _addresses(self._model) != self._planned_addresses:
            self.release()
            self._plan = None

    def _choose(self, keys: Mapping[str, sw.TensorType]) -> list[sw.Part]:
        if self._plan is None or self._plan.keys != keys:
            self.stage.check_may_plan()
            self._plan = None
            required = RequiredParameters(self._model, borrows_vocabulary=self._is_add_on)
            vocabulary = Vocabulary(self._model, self._model_config, self.target)
            if traced := can_trace(self._model):
                self._start_tracing()
            self._plan = Plan(self._model, keys, required, vocabulary, traced=traced)
            self._planned_addresses = _addresses(self._model)
        return self._plan.parts

    def _start_tracing(self) -> None:
        """vLLM traces only within a reload. A plain model loses nothing by that."""
        before, was_whole, self.is_whole = _layouts(self._model), self.is_whole, False
        start_reload(self._model)
        self.is_whole = (
            was_whole
            and self._model_config.quantization is None
            and _layouts(self._model) == before
            and not any(getattr(each, "fill_on_reload", False) for each in self._model.parameters())
        )

    def _is_optional(self, key: str) -> bool:
        """Released checkpoints also hold the layers that predict further tokens, for a draft."""
        config = self._model_config.hf_text_config
        first = getattr(config, "num_hidden_layers", 0)
        extra = range(first, first + (getattr(config, "num_nextn_predict_layers", 0) or 0))
        is_for_draft = ".mtp." in f".{key}" or any(f".layers.{n}." in f".{key}" for n in extra)
        is_unused = getattr(self._model, "is_unused_checkpoint_weight", lambda key: False)
        return key in self._planned.left_out or is_for_draft or bool(is_unused(key))

    def _check(self, unread: Iterable[str], unwritten: Iterable[str]) -> None:
        assert self.settings is not None
        shares_keys = self._is_in_target and self.settings.draft_name is None
        unread = () if shares_keys else (key for key in unread if not self._is_optional(key))
        self.ranks.check_complete(unread, unwritten, self.settings.ignore)

    def _start(self, unread: tuple[str, ...]) -> None:
        plan = self._planned
        if not all(self.ranks.gather(plan.is_checked and unread == self._unread)):
            plan.is_checked = False
            self._check(unread, plan.unwritten_before_loading())
        self._unread = unread
        self.is_whole, self._is_reloading = False, True
        start_reload(self._model)
        plan.begin()

    def _finish(self) -> None:
        plan = self._planned
        if not plan.is_checked:
            self._check({*self._unread, *plan.unused_keys()}, plan.unwritten())
            plan.is_checked = True
        self._is_reloading = False
        finish_reload(self._model, self._model_config, self._device)
        synchronize(self._device)

    def _abandon(self) -> None:
        """A layerwise reload that is left open would join its tensors with the next version's."""
        if self._is_reloading and not reloads_directly(self._model):
            with contextlib.suppress(Exception):
                finish_reload(self._model, self._model_config, self._device)
        self._is_reloading = False


def receiver_of(model: Any, model_config: Any, vllm_config: Any) -> Receiver:
    """The loader and the back end share one, so that a worker serves what it started with."""
    if "_shardwire" not in vars(model):
        model._shardwire = Receiver(model, model_config, vllm_config)
    receiver: Receiver = model._shardwire
    return receiver
