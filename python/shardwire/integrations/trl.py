"""TRL's GRPOTrainer, with a vLLM server that pulls the weights from every rank of the trainer."""

import contextlib
import socket
import time
from collections.abc import Iterator, Mapping
from typing import Any

import requests
import torch
import trl
from accelerate.utils import broadcast_object_list, is_peft_model

import shardwire as sw
from shardwire.integrations._versions import require_version

require_version("trl", "1.21")

from trl.generation.vllm_client import VLLMClient  # noqa: E402

__all__ = ["GRPOTrainer"]


@contextlib.contextmanager
def _without_nccl() -> Iterator[None]:
    """TRL's constructor refuses a device that NCCL cannot use, and has no hook for that check."""
    check = VLLMClient._check_weight_transfer
    VLLMClient._check_weight_transfer = lambda client, device: check(client, "cuda")
    try:
        yield
    finally:
        VLLMClient._check_weight_transfer = check


@contextlib.contextmanager
def _failing_together() -> Iterator[None]:
    """All ranks wait for the main one to leave the body, and raise if it did."""
    try:
        yield
    except Exception as error:
        broadcast_object_list([f"{type(error).__name__}: {error}"])
        raise
    if (failure := broadcast_object_list([None])[0]) is not None:
        raise sw.PeerLost(f"the main process failed with {failure}")


def _is_loopback(host: str) -> bool:
    addresses = {str(each[4][0]) for each in socket.getaddrinfo(host, None)}
    return all(each.startswith("127.") or each in ("0.0.0.0", "::1") for each in addresses)


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """Takes the arguments of TRL's, which must say `use_vllm=True` and `vllm_mode="server"`.

    `share_options` go to `Volume.share`, and `init_info` to the server's shardwire back end.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *others: Any,
        share_options: Mapping[str, Any] | None = None,
        init_info: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if args is None or not args.use_vllm or args.vllm_mode != "server":
            raise sw.InvalidArgument(
                'shardwire syncs to a vLLM server; set use_vllm=True and vllm_mode="server"'
            )
        with _without_nccl():
            super().__init__(model, reward_funcs, args, *others, **options)
        if self.vllm_generation.lora_sync:
            raise sw.Unsupported("this trainer syncs LoRA merged; serve without --enable-lora")
        self._share_options = dict(share_options or {})
        # Unlike FSDP2's DTensors, the shards of ZeRO-3 and FSDP1 bring no group.
        needs_group = torch.distributed.is_initialized() and not self.accelerator.is_fsdp2
        if needs_group and self._share_options.get("quantize") is not None:
            self._share_options.setdefault("group", torch.distributed.group.WORLD)
        self._share: sw.Share | None = None
        self._syncs = 0
        self._connect(init_info or {})
        self.vllm_generation.sync_weights = self._sync_weights

    def _connect(self, init_info: Mapping[str, Any]) -> None:
        is_main, listen = self.accelerator.is_main_process, None
        if is_main and not _is_loopback(self.vllm_generation.vllm_client.host):
            listen = "0.0.0.0:0"
        self._run = None
        if torch.distributed.is_initialized():
            job = sw.bootstrap(listen=listen)
            address, token, self._run = job.address, job.token, job.run
        else:
            address, token = sw.Registry(listen=listen).address, None
        self._volume = sw.Volume(address, token=token)
        with _failing_together():
            if is_main:
                server = self.vllm_generation.vllm_client.get_server_info()
                if (backend := server["weight_transfer_config"]["backend"]) != "shardwire":
                    raise sw.InvalidArgument(
                        f"the vLLM server's weight-transfer back end is {backend!r}; start it with "
                        """--weight-transfer-config '{"backend": "shardwire"}'"""
                    )
                settings = {**init_info, "registry": address, "name": "policy"}
                self._call("init_weight_transfer_engine", init_info=settings)

    def _call(self, route: str, **body: Any) -> Any:
        # TRL's own session would retry a failed update, and then drop the server's reason.
        reply = requests.post(f"{self.vllm_generation.vllm_client.base_url}/{route}", json=body)
        if not reply.ok:
            raise sw.PeerLost(f"the vLLM server failed in {route}: {reply.text}")
        return reply.json()

    def _weights(self) -> Any:
        """Asked at each sync, since training may wrap the model after a first evaluation."""
        if not is_peft_model(self.model):
            return self.model
        from shardwire.integrations.peft import merged

        return merged(self.model)()

    def _sync_weights(self) -> None:
        began = time.perf_counter()
        if self._share is None:
            self._share = self._volume.share(
                "policy",
                self._weights,
                rank=self.accelerator.process_index,
                world_size=self.accelerator.num_processes,
                run=self._run,
                **self._share_options,
            )
        self._syncs += 1  # The trainer's step goes back when it resumes or trains again.
        self._share.publish(self._syncs)
        size = 0
        try:
            with _failing_together():
                if self.accelerator.is_main_process:
                    size = self._update_server()
        finally:
            self._share.retract()
        if self.accelerator.is_main_process:
            metrics = self._metrics["train" if self.model.training else "eval"]
            metrics["shardwire/bytes"].append(size)
            metrics["shardwire/seconds"].append(time.perf_counter() - began)

    def _update_server(self) -> int:
        self._call("start_weight_update")
        self._call("update_weights", update_info={"version": self._syncs})
        reports = self._call("collective_rpc", method="shardwire_report")["results"]
        self._call("finish_weight_update", weight_version=str(self._syncs))
        return sum(each["bytes"] for each in reports)
