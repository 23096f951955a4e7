"""Pulls a LoRA adapter that is published alone, and puts it in place of the engine's."""

import time
from typing import Any

import torch
from vllm.distributed.parallel_state import get_world_group
from vllm.lora.request import _TensorLoRARequest

import shardwire as sw
from shardwire.integrations.vllm._receiver import connect, logged_summary, ranks_of, synchronize
from shardwire.integrations.vllm._settings import Adapter, Settings, Update


class AdapterReceiver:
    def __init__(self) -> None:
        self.mixed: set[int] = set()
        """The ids of adapters that a failed update has changed on some rank."""
        self._client: sw.Client | None = None
        self._subscriptions: dict[str, sw.Subscription] = {}
        self._tensors: dict[str, torch.Tensor] = {}

    def close(self) -> None:
        """The next update connects again."""
        if self._client is not None:
            self._client.close()
        self._client, self._subscriptions = None, {}

    def _keep(self, group: list[tuple[str, torch.Tensor]]) -> None:
        self._tensors |= {key: tensor.clone() for key, tensor in group}

    def _subscribe(self, settings: Settings, name: str) -> sw.Subscription:
        self._client = self._client or connect(settings)
        if name not in self._subscriptions:
            self._subscriptions[name] = self._client.subscribe(
                name,
                sw.ForKeys(lambda keys: [sw.Staged(key) for key in keys]),
                load=self._keep,
                staging_bytes=settings.staging_bytes,
            )
        return self._subscriptions[name]

    def update(
        self, worker: Any, settings: Settings, adapter: Adapter, update: Update
    ) -> dict[str, Any]:
        began = time.perf_counter()
        ranks, name = ranks_of(get_world_group()), adapter.name or settings.name
        with ranks.together():
            if worker.vllm_config.lora_config is None:
                raise sw.InvalidArgument("an adapter alone needs an engine with enable_lora=True")
            loaded = worker.model_runner.lora_manager._adapter_manager.get_adapter
            subscription = self._subscribe(settings, name)
            self._tensors = {}
            ranks.gather(None)  # A rank that has failed would be waited for in the pull.
            report = subscription.pull(
                version=update.version,
                group=ranks.group,
                verify=settings.verify,
                timeout=update.timeout,
            )
            request = _TensorLoRARequest(
                name,
                adapter.id,
                name,
                load_inplace=True,
                _lora_tensors=self._tensors,
                _peft_config=adapter.config,
            )
            before = loaded(adapter.id)
            try:
                worker.add_lora(request)
                # It has no file, so it could not be loaded again if it were evicted.
                worker.pin_lora(adapter.id)
                synchronize(worker.device)
            finally:
                # vLLM checks an adapter before it drops the old one, so a bad one changes nothing.
                if any(ranks.gather(loaded(adapter.id) is not before)):
                    self.mixed.add(adapter.id)
        self.mixed.discard(adapter.id)
        return logged_summary(report, began)
