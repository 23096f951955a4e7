"""One rank's part in an update."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel

import shardwire as sw
from shardwire.integrations._engine import MIXED, Ranks, summary_of
from shardwire.integrations._stage import NEEDS_UPDATE, Stage
from shardwire.integrations.sglang._plan import Plan, memory_of
from shardwire.integrations.sglang._request import Request

_logger = logging.getLogger("sglang.shardwire")


class Receiver:
    def __init__(self, runner: Any, flush_cache: Callable[[], bool]) -> None:
        self._runner, self._flush_cache = runner, flush_cache
        self._ranks = Ranks(get_parallel().tp_group.ranks)
        self._stage = Stage(self._ranks)
        self._request: Request | None = None
        self._client: sw.Client | None = None
        self._subscription: sw.Subscription | None = None
        self._plan: Plan | None = None
        self._unread: tuple[str, ...] = ()
        self._fault: str | None = None
        """Why the model must not run. All ranks have one, or none has."""
        self._has_updated = False
        """With these settings. It is the same on all ranks."""

    def release(self) -> None:
        """Lets go of the weights' memory. The next update binds again."""
        self._stage.cancel()
        if self._subscription is not None:
            self._subscription.release()

    def update_in_background(
        self, request: Request, check: Callable[[], None]
    ) -> list[dict[str, Any]]:
        """Returns every rank's status. `check` may refuse a stage."""
        with self._ranks.together():
            if request.action == "stage":
                self._start_stage(request, check)
            elif request.action == "cancel":
                self._stage.cancel()
            return self._ranks.gather(self._stage.status())

    def _start_stage(self, request: Request, check: Callable[[], None]) -> None:
        check()
        if request != self._request or not self._has_updated:
            raise sw.InvalidArgument(NEEDS_UPDATE)
        self._request = request
        subscription = self._subscribe(request)
        self._ranks.gather(None)  # A rank that has failed would be waited for in the stage.
        self._stage.start(
            subscription,
            version=request.version,
            timeout=request.timeout,
            verify=request.verify,
            memory=request.memory,
        )

    @torch.no_grad()
    def update(self, request: Request, check: Callable[[], None]) -> list[dict[str, Any]]:
        """Returns every rank's report, or raises on every rank. `check` may refuse to start."""
        began = time.perf_counter()
        model, updater = self._runner.model, self._runner.weight_updater
        self._fault, is_open = getattr(model, "_weights_invalid_error", None), False
        try:
            with self._ranks.together():
                check()
                if request.action == "commit":
                    staged = self._stage.wait(request.version, request.timeout)
                else:
                    staged = None
                    self._stage.cancel()
                    self._connect(request)
                self._ranks.gather(None)
                is_open = True
                self._unpack()
                with updater.weight_scope():
                    report = self._pull(request) if staged is None else self._commit(staged)
                self._check_complete(self._planned.unwritten_by_loader())
                is_open = False
                if error := updater.end_weight_update(run_post_load=False):
                    raise sw.Incomplete(error)
                reports = self._ranks.gather(summary_of(report, began))
            self._fault, self._has_updated = None, True
        finally:
            if is_open:
                with contextlib.suppress(Exception):  # The first error says more.
                    updater.end_weight_update(run_post_load=False)
            model._weights_invalid_error = self._fault  # SGLang runs no model that has one.
            self._forget_moved_memory()
        _logger.info("shardwire took %s", reports)
        return reports

    def _pull(self, request: Request) -> sw.Report:
        subscription = self._subscribe(request)
        self._ranks.gather(None)  # A rank that has failed would be waited for in the pull.
        return subscription.pull(
            version=request.version,
            group=self._ranks.group,
            verify=request.verify,
            timeout=request.timeout,
        )

    def _commit(self, staged: sw.Report) -> sw.Report:
        if self._planned.memory != memory_of(self._runner.model):
            raise sw.InvalidArgument(NEEDS_UPDATE)
        self._stage.commit()
        return staged

    def _connect(self, request: Request) -> None:
        assert request.registry is not None
        if request != self._request or self._client is None:
            if self._client is not None:
                self._client.close()
            self._client = self._subscription = self._plan = None
            self._has_updated = False
            self._client = sw.Client(
                request.registry, transports=request.transports, devices=request.devices
            )
        self._request = request

    def _unpack(self) -> None:
        """Lets SGLang undo what it did for its kernels. Only a plain model loses nothing by it."""
        runner = self._runner
        torch.get_device_module(runner.device).synchronize()
        before, fault, self._fault = memory_of(runner.model), self._fault, MIXED
        runner.weight_updater.begin_weight_update()
        is_plain = runner.model_config.quantization is None and memory_of(runner.model) == before
        if all(self._ranks.gather(is_plain)):
            self._fault = fault

    def _forget_moved_memory(self) -> None:
        """A plan would keep the old tensors alive, and a pull would fill those."""
        if self._plan is not None and self._plan.memory != memory_of(self._runner.model):
            self.release()
            self._plan = None

    def _subscribe(self, request: Request) -> sw.Subscription:
        assert self._client is not None
        self._forget_moved_memory()
        self._subscription = self._subscription or self._client.subscribe(
            request.name,
            sw.ForKeys(self._choose),
            cast=True,
            load=lambda group: self._planned.load(group),
            staging_bytes=request.staging_bytes,
            before_write=self._start,
        )
        return self._subscription

    @property
    def _planned(self) -> Plan:
        assert self._plan is not None
        return self._plan

    @property
    def _ignored(self) -> list[str]:
        assert self._request is not None
        return self._request.ignore or []

    def _choose(self, keys: Mapping[str, sw.TensorType]) -> list[sw.Part]:
        if self._plan is None or self._plan.keys != keys:
            self._stage.check_may_plan()
            self._plan = None
            self._plan = Plan(self._runner, keys)
        return self._plan.destinations

    def _check_complete(self, unwritten: list[str]) -> None:
        self._ranks.check_complete(self._unread, unwritten, self._ignored)

    def _start(self, unread: tuple[str, ...]) -> None:
        self._unread = unread
        self._check_complete(self._planned.unwritten)
        # The scheduler waits for this update, so nothing can enter the cache before it ends.
        if not all(self._ranks.gather(self._flush_cache())):
            raise sw.InvalidArgument("SGLang would not flush its prefix cache")
        self._fault = MIXED
        self._planned.begin(self._ignored)
