"""The two classes that vLLM makes in each worker."""

from typing import Any

from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

import shardwire as sw
from shardwire.integrations._engine import parse
from shardwire.integrations.vllm._lora import AdapterReceiver
from shardwire.integrations.vllm._receiver import Receiver, receiver_of
from shardwire.integrations.vllm._settings import BACKGROUND_ACTIONS, Adapter, Settings, Update


def _parse_extra_config(given: dict[str, Any]) -> tuple[Settings, Update]:
    settings = dict(given)
    update = Update(settings.pop("version", None), settings.pop("timeout", None))
    return parse(Settings, settings, "model_loader_extra_config"), update


class Backend(WeightTransferEngine):  # type: ignore[misc]
    """Each `update_weights` is a whole update, so the engine never runs in the midst of one."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.worker: Any = None
        self.report: dict[str, Any] | None = None
        self._settings: Settings | None = None
        self.adapters = AdapterReceiver()
        load_config = self.vllm_config.load_config
        if load_config.load_format == "shardwire":
            self._settings, _ = _parse_extra_config(load_config.model_loader_extra_config)

    def parse_init_info(self, init_dict: dict[str, Any]) -> Settings:
        return parse(Settings, init_dict, "init_info")

    def parse_update_info(self, update_dict: dict[str, Any]) -> Update:
        return parse(Update, update_dict, "update_info")

    def init_transfer_engine(self, init_info: Settings) -> None:
        self.adapters.close()
        self._settings = init_info

    def start_weight_update(self) -> None:
        self.report = None

    def update_weights(self, update_info: dict[str, Any]) -> None:
        ranks = self._receiver().ranks
        with ranks.together():
            update = self.parse_update_info(update_info)
            self._receiver().configure(self._require_settings())
            # vLLM also takes a list, with an entry for each rank.
            if any(other != update for other in ranks.gather(update)):
                raise sw.InvalidArgument("all ranks need the same update_info")
        self.receive_weights(update)

    def update_in_background(self, update_info: dict[str, Any]) -> None:
        """For the actions that need no `start_weight_update`."""
        update, receiver = self.parse_update_info(update_info), self._receiver()
        if receiver.is_draft:
            raise sw.InvalidArgument("a draft model cannot be staged; pull it")
        if update.action == "cancel":
            receiver.stage.cancel()
            return
        receiver.configure(self._require_settings())
        receiver.start_stage(update)

    def receive_weights(self, update_info: Update) -> None:
        if update_info.action in BACKGROUND_ACTIONS:
            raise sw.InvalidArgument(f"{update_info.action!r} takes one update_info, not a list")
        if update_info.lora is not None:
            adapter, settings = parse(Adapter, update_info.lora, "lora"), self._require_settings()
            self.report = self.adapters.update(self.worker, settings, adapter, update_info)
            return
        receiver = self._receiver()
        receiver.target = self.worker.get_model() if receiver.is_draft else None
        self.report = receiver.update(update_info)

    def _receiver(self) -> Receiver:
        return receiver_of(self.model, self.model_config, self.vllm_config)

    def _require_settings(self) -> Settings:
        if self._settings is None:
            raise sw.InvalidArgument("call init_weight_transfer_engine first, with the registry")
        return self._settings

    def finish_weight_update(self) -> None:
        if self.report is None:
            raise sw.InvalidArgument(
                "nothing was pulled or committed, so there is nothing to finish"
            )

    def shutdown(self) -> None:
        self.adapters.close()
        draft = self.worker and self.worker.get_draft_model()
        for model in (self.model, draft):
            if (receiver := getattr(model, "_shardwire", None)) is not None:
                receiver.close()


class Loader(BaseModelLoader):  # type: ignore[misc]
    """Builds the model empty and then updates it, since vLLM traces a loader only in a reload."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        self._settings, self._first = _parse_extra_config(load_config.model_loader_extra_config)

    def download_model(self, model_config: Any) -> None:
        pass

    def load_weights(self, model: Any, model_config: Any) -> None:
        pass

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        model = super().load_model(vllm_config, model_config, prefix)
        self._pull(vllm_config, model_config, model, self._first)
        return model

    def reload_model(self, vllm_config: Any, model_config: Any, model: Any, **options: Any) -> None:
        self._pull(vllm_config, model_config, model, Update(timeout=self._first.timeout))

    def _pull(self, vllm_config: Any, model_config: Any, model: Any, update: Update) -> None:
        receiver = receiver_of(model, model_config, vllm_config)
        receiver.configure(receiver.settings or self._settings)
        # A draft has versions of its own.
        receiver.update(Update(timeout=update.timeout) if receiver.is_draft else update)
