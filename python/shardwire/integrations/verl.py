"""verl's checkpoint engine "shardwire". verl finds it through an entry point.

verl hands each trainer rank a stream of gathered tensors, and wants whole tensors back in each
rollout worker. So the stream is cut into buckets, and each bucket is a share of its own: every
trainer rank holds a piece of it, and the workers read those pieces and relay them to each other.
"""

import asyncio
import contextlib
import dataclasses
import glob
import json
import math
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping, Sequence
from typing import Any

import ray
import torch
from torch.distributed.tensor import DTensor
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
from verl.utils.device import get_device_id, get_device_name
from verl.workers.rollout.utils import ensure_async_iterator

import shardwire as sw
from shardwire.integrations._versions import require_version

__all__ = ["ShardwireCheckpointEngine"]

_Weights = Iterable[tuple[str, torch.Tensor]] | AsyncIterable[tuple[str, torch.Tensor]]

_FP8 = sw.BlockFP8 | None

_CONTENTS = "contents"
"""The key that lists a bucket's tensors. All ranks publish it, so a pull fails if they disagree."""
_SMALLEST_PIECE_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class _Sync:
    registry: str
    token: str = dataclasses.field(repr=False)
    name: str
    """New for each sync, so that buckets of two syncs never mix. verl's step numbers may repeat."""
    trainers: int
    workers: int


def _key(position: int, name: str) -> str:
    return f"{position}:{name}"  # A stream may repeat a name.


def _cut(shape: Sequence[int], share: int, shares: int, block_rows: int | None) -> int:
    """Where a share of the flattened tensor starts. With `block_rows`, that is between blocks."""
    element = math.prod(shape) * share // shares
    if block_rows is None:
        return element
    return element - element % (shape[-2] * shape[-1]) % (block_rows * shape[-1])


def _piece(
    key: str, tensor: torch.Tensor, turn: int, trainers: int, block_rows: int | None
) -> list[sw.Part]:
    """What the rank whose `turn` it is keeps. It copies, since exporters reuse their buffers."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        return [sw.Part(key, tensor.clone())]
    owners = max(1, min(trainers, tensor.nbytes // _SMALLEST_PIECE_BYTES))
    if turn >= owners:
        return []
    if owners == 1:
        return [sw.Part(key, tensor.clone(memory_format=torch.contiguous_format))]
    start, stop = (_cut(tensor.shape, each, owners, block_rows) for each in (turn, turn + 1))
    elements = tensor.reshape(-1)[start:stop].clone()
    return [sw.Part(key, elements, sw.FlatSlice(start, stop), tensor.shape)]


@dataclasses.dataclass
class _Bucket:
    names: list[str] = dataclasses.field(default_factory=list)
    parts: list[sw.Part] = dataclasses.field(default_factory=list)
    """Those of this rank."""
    size: int = 0
    """Of the whole tensors."""
    wire_size: int = 0
    quantized: dict[str, tuple[str, Sequence[int]]] = dataclasses.field(default_factory=dict)
    """By key, the tensor's own type and its block."""

    def add(self, name: str, tensor: torch.Tensor, turn: int, trainers: int, fp8: _FP8) -> None:
        key, size = _key(len(self.names), name), tensor.numel() * tensor.element_size()
        self.names.append(name)
        self.size += size
        block_rows = None
        if fp8 is not None and fp8.matches(name, tensor.shape, tensor.dtype) and size > 0:
            self.quantized[key] = str(tensor.dtype).removeprefix("torch."), fp8.block
            block_rows, (*leading, rows, columns) = fp8.block[0], tensor.shape
            scales = math.prod(leading) * -(-rows // block_rows) * -(-columns // fp8.block[1])
            size = tensor.numel() + torch.float32.itemsize * scales
        self.wire_size += size
        self.parts += _piece(key, tensor, turn, trainers, block_rows)

    def finished(self, *, is_last: bool) -> "_Bucket":
        text = json.dumps({"names": self.names, "quantized": self.quantized, "is_last": is_last})
        contents = torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)
        self.parts.append(sw.Part(_CONTENTS, contents))
        return self

    def narrowed(self, fp8: _FP8) -> _FP8:
        """The same settings for just this bucket's keys."""
        if fp8 is None or not self.quantized:
            return None
        return dataclasses.replace(fp8, keys=[*map(glob.escape, self.quantized)], exclude=())


def _dequantized(codes: torch.Tensor, scales: torch.Tensor, block: Sequence[int]) -> torch.Tensor:
    rows, columns = codes.shape[-2:]
    spread = scales.repeat_interleave(block[1], -1)[..., :columns]
    return codes.float().mul_(spread.repeat_interleave(block[0], -2)[..., :rows, :])


async def _buckets(
    weights: _Weights, bucket_size: int, rank: int, trainers: int, fp8: _FP8
) -> AsyncIterator[_Bucket]:
    bucket, count, has_quantized = _Bucket(), 0, False
    async for name, tensor in ensure_async_iterator(weights):
        if not isinstance(tensor, torch.Tensor):
            raise sw.InvalidArgument(f"'{name}' is a {type(tensor).__name__}, not a tensor")
        if bucket.names and bucket.size + tensor.numel() * tensor.element_size() > bucket_size:
            yield bucket.finished(is_last=False)
            bucket = _Bucket()
        bucket.add(name, tensor, (rank + count) % trainers, trainers, fp8)
        count, has_quantized = count + 1, has_quantized or bool(bucket.quantized)
    if not bucket.names:
        raise sw.InvalidArgument("the trainer exported no weights")
    if fp8 is not None and not has_quantized:
        raise sw.InvalidArgument("quantize matches none of the weights that the trainer exported")
    yield bucket.finished(is_last=True)


class _Arrival:
    """One bucket on its way into new tensors. SGLang's adapter keeps them, so none is reused."""

    def __init__(self, client: sw.Client, name: str, reshare: bool, timeout: float) -> None:
        kind = get_device_name()
        device = torch.device("cpu" if kind == "cpu" else f"{kind}:{get_device_id()}")
        tensors: dict[str, torch.Tensor] = {}

        def allocate(keys: Mapping[str, sw.TensorType]) -> dict[str, torch.Tensor]:
            for key, each in keys.items():
                place = "cpu" if key == _CONTENTS else device
                dtype = getattr(torch, each.dtype)
                tensors[key] = torch.empty(each.shape, dtype=dtype, device=place)
            if kind != "cpu":
                # This may be an earlier bucket's memory, which queued copies have yet to read.
                torch.accelerator.synchronize(device)
            return tensors

        self._tensors = tensors
        self._subscription = client.subscribe(name, sw.ForKeys(allocate), reshare=reshare)
        self._pull = self._subscription.pull_async(timeout=timeout)

    async def wait(self) -> tuple[list[tuple[str, torch.Tensor]], bool]:
        """The tensors in the trainers' order, and whether the bucket is the last."""
        await self._pull
        contents = json.loads(bytes(self._tensors[_CONTENTS].tolist()))
        # Copies, since other workers may still be reading the codes. verl's FP8 rollouts quantise
        # whatever they are given, and would take codes for values.
        tensors = dict(self._tensors)
        for key, (dtype, block) in contents["quantized"].items():
            values = _dequantized(tensors[key], tensors[f"{key}_scale_inv"], block)
            tensors[key] = values.to(getattr(torch, dtype))
        names = enumerate(contents["names"])
        return [(name, tensors[_key(at, name)]) for at, name in names], contents["is_last"]

    def close(self) -> None:
        self._subscription.close()
        self._tensors.clear()


class ShardwireCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """verl gives `bucket_size` and `is_master`, and the rest comes from `engine_kwargs.shardwire`.

    `timeout` is the longest wait for one bucket, in seconds. With `reshare`, workers read from each
    other too. `transports` and `devices` are as for a Volume. `quantize` is a BlockFP8, or a dict
    of its arguments: those weights travel in FP8, and workers get them back in their own type.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        *,
        timeout: float = 600,
        reshare: bool = True,
        transports: Sequence[str] | None = None,
        devices: Sequence[str] | None = None,
        quantize: sw.BlockFP8 | Mapping[str, Any] | None = None,
    ) -> None:
        # Not at import, where verl would hide a plugin's error.
        require_version("verl", "0.9")
        if bucket_size <= 0:
            raise sw.InvalidArgument("update_weights_bucket_megabytes must be positive")
        self._quantize = sw.BlockFP8(**quantize) if isinstance(quantize, Mapping) else quantize
        if not isinstance(self._quantize, _FP8):
            raise sw.InvalidArgument(f"quantize must be a BlockFP8 or a dict, not {quantize!r}")
        self._bucket_size, self._is_master = bucket_size, is_master
        self._timeout, self._reshare = timeout, reshare
        self._network: dict[str, Any] = {"transports": transports, "devices": devices}
        self._registry: sw.Registry | None = None
        self._token = secrets.token_hex(32)
        self._sync: _Sync | None = None
        self._rank: int | None = None
        self._open = contextlib.ExitStack()

    def prepare(self) -> dict[str, str]:
        """verl calls this before each sync. The master returns the address of its registry."""
        self.finalize()  # verl skips that after a failure.
        if not self._is_master:
            return {}
        if self._registry is None:
            host = ray.util.get_node_ip_address().strip("[]")
            listen = f"[{host}]:0" if ":" in host else f"{host}:0"
            self._registry = sw.Registry(listen=listen, token=self._token)
        return {"registry": self._registry.address, "token": self._token}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, str]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        """The arguments of `init_process_group`, for each trainer and each rollout worker."""
        trainers, workers = actor_wg_world_size, rollout_world_size
        master = next(filter(None, metadata[:trainers]), None)
        if master is None:
            raise sw.InvalidArgument("no trainer's checkpoint engine was made with is_master=True")
        name = f"verl-{secrets.token_hex(8)}"
        sync = _Sync(master["registry"], master["token"], name, trainers, workers)
        return {"sync": [sync] * trainers, "rank": [*range(trainers)]}, {"sync": [sync] * workers}

    def init_process_group(self, sync: _Sync, rank: int | None = None) -> None:
        """Joins the sync: with a `rank` as a trainer, and otherwise as a rollout worker."""
        self._sync, self._rank = sync, rank

    def finalize(self) -> None:
        """Ends the sync, and closes what it opened."""
        self._sync = None
        self._open.close()

    def _current(self, *, sending: bool) -> _Sync:
        if self._sync is None or sending == (self._rank is None):
            role = "trainer" if sending else "rollout worker"
            raise sw.InvalidArgument(f"init_process_group has not made this process a {role}")
        return self._sync

    async def send_weights(
        self, weights: _Weights, global_steps: int | None = None
    ) -> dict[str, float]:
        """Returns once every worker has every bucket, with metrics for verl's log."""
        began, sync, rank = time.perf_counter(), self._current(sending=True), self._rank or 0
        offered: sw.Share | None = None
        total = number = 0
        with sw.Volume(sync.registry, token=sync.token, **self._network) as volume:
            self._open.callback(volume.close)
            # The next bucket is gathered while the workers read the one on offer.
            buckets = _buckets(weights, self._bucket_size, rank, sync.trainers, self._quantize)
            async for bucket in buckets:
                await self._withdraw_once_read(offered, sync)
                offered = volume.share(
                    f"{sync.name}-{number}",
                    bucket.parts,
                    rank=rank,
                    world_size=sync.trainers,
                    run=sync.name,
                    quantize=bucket.narrowed(self._quantize),
                )
                offered.publish(1)
                total, number = total + bucket.wire_size, number + 1
            await self._withdraw_once_read(offered, sync)
        return {"shardwire/bytes": total, "shardwire/seconds": time.perf_counter() - began}

    async def _withdraw_once_read(self, share: sw.Share | None, sync: _Sync) -> None:
        if share is not None:
            await asyncio.to_thread(share.wait_pulled, sync.workers, timeout=self._timeout)
            share.close()

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, torch.Tensor]]:
        """Yields whole tensors on this worker's device. They are the caller's to keep."""
        sync = self._current(sending=False)
        # Trainers count only open subscriptions. So a bucket's stays open until the next has
        # arrived, and the last one's until `finalize`.
        client = self._open.enter_context(
            sw.Client(sync.registry, token=sync.token, **self._network)
        )

        def start(number: int) -> _Arrival:
            arrival = _Arrival(client, f"{sync.name}-{number}", self._reshare, self._timeout)
            self._open.callback(arrival.close)
            return arrival

        arrivals, is_last = [start(0)], False
        while not is_last:
            tensors, is_last = await arrivals[-1].wait()
            if len(arrivals) > 1:
                arrivals[-2].close()
            if not is_last:
                arrivals.append(start(len(arrivals)))
            for named in tensors:
                yield named


CheckpointEngineRegistry.register("shardwire")(ShardwireCheckpointEngine)
