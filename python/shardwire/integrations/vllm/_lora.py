"""Pulls a LoRA adapter that is published alone, and puts it in place of the engine's."""

import time
from typing import Any

import torch
from vllm.distributed.parallel_state import get_world_group
from vllm.lora.request import _TensorLoRARequest

import shardwire as sw
from shardwire.integrations.vllm._receiver import connect, logged_summary, ranks_of
from shardwire.integrations.vllm._settings import Adapter, Settings, Update


class AdapterReceiver:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._ranks = ranks_of(get_world_group())
        self._client = connect(settings)
        self._subscriptions: dict[str, sw.Subscription] = {}
        self._tensors: dict[str, torch.Tensor] = {}

    def close(self) -> None:
        self._client.close()

    def _keep(self, group: list[tuple[str, torch.Tensor]]) -> None:
        self._tensors |= {key: tensor.clone() for key, tensor in group}

    def update(self, worker: Any, adapter: Adapter, update: Update) -> dict[str, Any]:
        began = time.perf_counter()
        if worker.vllm_config.lora_config is None:
            raise sw.InvalidArgument("an adapter alone needs an engine with enable_lora=True")
        name = adapter.name or self._settings.name
        if name not in self._subscriptions:
            self._subscriptions[name] = self._client.subscribe(
                name,
                sw.ForKeys(lambda keys: [sw.Staged(key) for key in keys]),
                load=self._keep,
                staging_bytes=self._settings.staging_bytes,
            )
        self._tensors = {}
        report = self._subscriptions[name].pull(
            version=update.version,
            group=self._ranks.group,
            verify=self._settings.verify,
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
        worker.add_lora(request)
        # It has no file, so it could not be loaded again if it were evicted.
        worker.pin_lora(adapter.id)
        return logged_summary(report, began)
