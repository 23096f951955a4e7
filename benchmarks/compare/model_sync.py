"""A whole model from two trainer ranks to two tensor-parallel ranks, on one host."""

import math
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch.distributed as dist
from ml_dtypes import bfloat16

import shardwire as sw
from compare import with_gloo, with_shardwire
from compare.cases import Array, random_bits
from compare.workers import Worker

RANKS = 2
ROUNDS = 7


@dataclass(frozen=True)
class Weight:
    """A tensor of the model. The two trainers shard it along dim 0."""

    name: str
    shape: tuple[int, ...]
    reader_dim: int | None
    """None if readers replicate it."""


def smollm2_135m() -> list[Weight]:
    hidden, key_value, intermediate = 576, 192, 1536
    layer = [
        Weight("input_layernorm", (hidden,), None),
        Weight("q_proj", (hidden, hidden), 0),
        Weight("k_proj", (key_value, hidden), 0),
        Weight("v_proj", (key_value, hidden), 0),
        Weight("o_proj", (hidden, hidden), 1),
        Weight("post_attention_layernorm", (hidden,), None),
        Weight("gate_proj", (intermediate, hidden), 0),
        Weight("up_proj", (intermediate, hidden), 0),
        Weight("down_proj", (hidden, intermediate), 1),
    ]
    return [
        Weight("embed_tokens", (49152, hidden), 0),
        *(Weight(f"{i}.{one.name}", one.shape, one.reader_dim) for i in range(30) for one in layer),
        Weight("norm", (hidden,), None),
    ]


MODEL = smollm2_135m()


def _views(block: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    return [flat.reshape(shape) for flat, shape in zip(np.split(block, ends), shapes, strict=False)]


class _Rank:
    """Ranks 0 and 1 train, and 2 and 3 read. Version v of a weight is its bits plus v."""

    def __init__(self, whole: Sequence[Array], rank: int) -> None:
        self.trains, self.rank = rank < RANKS, rank % RANKS
        self.dims = [0 if self.trains else weight.reader_dim for weight in MODEL]
        self._originals = [
            tensor if dim is None else np.split(tensor, RANKS, dim)[self.rank]
            for tensor, dim in zip(whole, self.dims, strict=True)
        ]
        self.bind(np.ones(sum(shard.size for shard in self._originals), np.uint16))

    def bind(self, block: Array) -> None:
        self.block = block
        self.shards = _views(block, [shard.shape for shard in self._originals])

    def step(self, version: int) -> None:
        if self.trains:
            for shard, original in zip(self.shards, self._originals, strict=True):
                np.add(original, version, out=shard)

    def sync(self, version: int, way: str) -> None:
        raise NotImplementedError

    def timed_sync(self, version: int, way: str, start: float) -> float:
        time.sleep(max(0, start - time.monotonic()))
        self.sync(version, way)
        return time.monotonic() - start

    def verify(self, version: int) -> None:
        for weight, shard, original in zip(MODEL, self.shards, self._originals, strict=True):
            if not np.array_equal(shard, original + version):
                raise RuntimeError(f"wrong bytes in {weight.name}")


class _ShardwireRank(_Rank):
    def __init__(self, registry: str, memory: str, whole: Sequence[Array], rank: int) -> None:
        super().__init__(whole, rank)
        if self.trains:
            volume = sw.Volume(registry)
            self.bind(with_shardwire.in_memory(self.block, volume, memory))
            self._share = volume.share(memory, self._parts(), rank=self.rank, world_size=RANKS)
        else:
            self._subscription = sw.Client(registry).subscribe(memory, self._parts())

    def _parts(self) -> list[sw.Part]:
        return [
            sw.Part(
                weight.name,
                shard.view(bfloat16),
                sw.MeshSlice((RANKS,), ["R" if dim is None else f"S({dim})"], (self.rank,)),
                weight.shape,
            )
            for weight, shard, dim in zip(MODEL, self.shards, self.dims, strict=True)
        ]

    def step(self, version: int) -> None:
        if self.trains:
            self._share.retract()
        super().step(version)

    def sync(self, version: int, way: str) -> None:
        if self.trains:
            self._share.publish(version)
        else:
            self._subscription.pull(min_version=version)


GLOO_WAYS = {"a tensor at a time": 1, "a layer at a time": 9, "five layers at a time": 45}


class _GlooRank(_Rank):
    """Trainer 0 gathers some tensors and broadcasts them, and each reader keeps its slices."""

    def __init__(self, store: str, whole: Sequence[Array], rank: int) -> None:
        super().__init__(whole, rank)
        with_gloo.join_group(store, rank, 2 * RANKS)
        self._trainers = dist.new_group(range(RANKS))
        self._receivers = dist.new_group([0, *range(RANKS, 2 * RANKS)])
        self._shapes = [(weight.shape[0] // RANKS, *weight.shape[1:]) for weight in MODEL]
        self._ends = np.cumsum([0, *map(math.prod, self._shapes)])
        self._buffer = np.ones(RANKS * self._ends[-1], np.uint16)

    def sync(self, version: int, way: str) -> None:
        for first in range(0, len(MODEL), GLOO_WAYS[way]):
            last = min(first + GLOO_WAYS[way], len(MODEL))
            mine = slice(self._ends[first], self._ends[last])
            halves = self._buffer[: RANKS * (mine.stop - mine.start)].reshape(RANKS, -1)
            gathered = with_gloo.as_bf16(halves)
            if self.trains:
                into = list(gathered) if self.rank == 0 else None
                dist.gather(with_gloo.as_bf16(self.block[mine]), into, 0, self._trainers)
            if not self.trains or self.rank == 0:
                dist.broadcast(gathered, 0, self._receivers)
            if not self.trains:
                self._keep_slices(
                    first, [_views(half, self._shapes[first:last]) for half in halves]
                )

    def _keep_slices(self, first: int, halves: Sequence[Sequence[Array]]) -> None:
        for index, pieces in enumerate(zip(*halves, strict=True), first):
            shard, dim = self.shards[index], self.dims[index]
            if dim == 0:
                shard[...] = pieces[self.rank]
            elif dim is None:
                np.concatenate(pieces, out=shard)
            else:
                columns = slice(self.rank * shard.shape[1], (self.rank + 1) * shard.shape[1])
                np.concatenate([piece[:, columns] for piece in pieces], out=shard)


class _RegistryHost:
    def __init__(self) -> None:
        self._registry = sw.Registry()

    def address(self) -> str:
        return self._registry.address


def _on_all(ranks: Sequence[Worker], method: str, *arguments: object) -> list[Any]:
    for rank in ranks:
        rank.begin(method, *arguments)
    return [rank.result() for rank in ranks]


def _time_sync(ranks: Sequence[Worker], version: int, way: str) -> float:
    """From the moment that the trainers have a version until the last reader has it."""
    _on_all(ranks, "step", version)
    seconds = _on_all(ranks, "timed_sync", version, way, time.monotonic() + 0.01)
    _on_all(ranks[RANKS:], "verify", version)
    return float(max(seconds[RANKS:]))


def measure() -> dict[str, Any]:
    shapes = [weight.shape for weight in MODEL]
    bits = random_bits(sum(map(math.prod, shapes)))
    whole = _views(bits, shapes)
    with ExitStack() as stack:

        def start(make: Callable[[Sequence[Array], int], _Rank]) -> list[Worker]:
            return [
                stack.enter_context(Worker(partial(make, whole, rank), with_gloo.ENVIRONMENT))
                for rank in range(2 * RANKS)
            ]

        registry = stack.enter_context(Worker(_RegistryHost, {})).call("address")
        engines = {
            engine: start(partial(_ShardwireRank, registry, memory))
            for memory, engine in with_shardwire.ENGINES.items()
        }
        ways = dict.fromkeys(engines, "publish and pull")
        for engine, ranks in engines.items():
            _time_sync(ranks, 1, ways[engine])

        gloo = engines["gloo"] = start(partial(_GlooRank, f"{tempfile.mkdtemp()}/store"))
        trials = {
            way: min(_time_sync(gloo, version, way) for version in (0, 1)) for way in GLOO_WAYS
        }
        ways["gloo"] = min(trials, key=trials.__getitem__)

        rounds: dict[str, list[float]] = {engine: [] for engine in engines}
        for version in range(2, 2 + ROUNDS):
            for engine, ranks in engines.items():
                rounds[engine].append(_time_sync(ranks, version, ways[engine]))
    results = {
        engine: {"way": ways[engine], "seconds": median(times), "rounds": times}
        for engine, times in rounds.items()
    }
    return {"model_bytes": bits.nbytes, "engines": results, "gloo_trials": trials}
