"""With a vLLM that the adapter does not fit, only those who ask for shardwire get an error."""

import contextlib
from typing import Any

import shardwire as sw


def register_refusal(refusal: sw.Unsupported) -> None:
    def refuse(*arguments: Any, **options: Any) -> None:
        raise refusal

    # An older release may have neither registry.
    with contextlib.suppress(ImportError):
        from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

        loader = type("Loader", (BaseModelLoader,), {"__new__": refuse})
        register_model_loader("shardwire")(loader)

        from vllm.distributed.weight_transfer import WeightTransferEngineFactory

        backend = type("Backend", (), {"__new__": refuse})
        WeightTransferEngineFactory.register_engine("shardwire", backend)
