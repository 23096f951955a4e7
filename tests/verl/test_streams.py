"""Engines from verl's registry, in one process, on streams that a healthy trainer seldom gives."""

import asyncio
import importlib.metadata
import weakref

import pytest
import ray
import torch
from verl.checkpoint_engine import CheckpointEngineRegistry

import shardwire as sw
from fp8_reference import quantized, varied
from tensors import identical

MIB = 1 << 20


class Job:
    def __init__(self, trainers, workers, bucket_size=4 * MIB, timeout=30, **options):
        options |= {"bucket_size": bucket_size, "timeout": timeout}
        new = CheckpointEngineRegistry.new
        self.trainers = [new("shardwire", is_master=n == 0, **options) for n in range(trainers)]
        self.workers = [new("shardwire", **options) for _ in range(workers)]

    def connect(self):
        metadata = [each.prepare() for each in self.trainers + self.workers]
        topology = self.trainers[0].build_topology(len(self.trainers), len(self.workers), metadata)
        for engines, arguments in zip((self.trainers, self.workers), topology, strict=True):
            for rank, engine in enumerate(engines):
                engine.init_process_group(**{key: each[rank] for key, each in arguments.items()})

    def sync(self, streams, consume=None):
        """Each trainer's outcome, and each worker's. An error is one."""

        async def run():
            calls = [e.send_weights(s) for e, s in zip(self.trainers, streams, strict=True)]
            calls += [(consume or keep)(each.receive_weights()) for each in self.workers]
            return await asyncio.gather(*calls, return_exceptions=True)

        self.connect()
        outcomes = asyncio.run(run())
        if not any(isinstance(each, Exception) for each in outcomes):
            for engine in self.trainers + self.workers:
                engine.finalize()
        return outcomes[: len(streams)], outcomes[len(streams) :]


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")


async def keep(weights):
    return [each async for each in weights]


def assert_equal(received, expected):
    if isinstance(received, Exception):
        raise received
    assert [name for name, _ in received] == [name for name, _ in expected]
    for (name, tensor), (_, other) in zip(received, expected, strict=True):
        assert (tensor.dtype, tensor.shape) == (other.dtype, other.shape), name
        assert torch.equal(tensor.double(), other.double()), name


def layers(count):
    return [(f"layers.{n}", torch.randn(MIB // 2)) for n in range(count)]


@pytest.mark.parametrize("options", [{}, {"reshare": False}, {"transports": ["tcp"]}], ids=str)
@pytest.mark.parametrize("trainers", [1, 3])
def test_every_kind_of_tensor_arrives_in_order(trainers, options):
    weights = [
        ("larger than a bucket", torch.randn(1201, 1001)),
        ("transposed", torch.randn(700, 901).T),
        ("parameter", torch.nn.Parameter(torch.randn(5, 3, dtype=torch.bfloat16))),
        ("fp8", torch.randn(33).to(torch.float8_e4m3fn)),
        ("scalar", torch.tensor(7)),
        ("scalar", torch.tensor(8)),
        ("empty", torch.empty(0, 4)),
        ("contents", torch.tensor([True, False])),
        *layers(11),
    ]
    _, received = Job(trainers, 3, **options).sync([weights] * trainers)
    for each in received:
        assert_equal(each, weights)


@pytest.mark.parametrize("trainers", [1, 3])
def test_weights_travel_in_fp8_and_quantise_again_to_the_same_codes(trainers):
    weights = [
        ("up_proj.weight", varied(1300, 1300)),
        ("experts.down_proj", varied(5, 600, 600)),
        ("norm.weight", varied(9)),
        ("embed_tokens.weight", varied(1300, 1300)),
    ]
    sent, [received] = Job(trainers, 1, quantize={}).sync([weights] * trainers)
    assert_equal(received[2:], weights[2:])
    for (name, weight), (_, got) in zip(weights[:2], received, strict=False):
        assert got.dtype == weight.dtype, name
        assert all(map(identical, quantized(got), quantized(weight))), name
    saved = sum(each.numel() for _, each in weights[:2]) - 4 * (11 * 11 + 5 * 5 * 5)
    assert sent[0]["shardwire/bytes"] == sum(each.nbytes for _, each in weights) - saved


def test_quantize_must_match_a_weight():
    [sent], _ = Job(1, 0, quantize={"keys": ["absent"]}).sync([layers(1)])
    assert "matches none" in str(sent)


def test_an_exporter_may_reuse_its_buffer():
    weights = layers(5)

    def export():
        buffer = torch.empty(MIB // 2)
        for name, tensor in weights:
            yield name, buffer.copy_(tensor)

    for trainers in (1, 2):
        _, [received] = Job(trainers, 1).sync([export() for _ in range(trainers)])
        assert_equal(received, weights)


def test_a_slow_worker_holds_two_buckets_and_the_trainers_wait_for_it(monkeypatch):
    alive, exported, leads, held = weakref.WeakSet(), [], [], []
    empty = torch.empty

    def allocate(*arguments, **options):
        tensor = empty(*arguments, **options)
        alive.add(tensor.untyped_storage())
        return tensor

    def export():
        for named in layers(20):
            exported.append(named[0])
            yield named

    async def consume(weights):
        async for _ in weights:
            await asyncio.sleep(0.05)
            leads.append(len(exported) - len(leads))
            held.append(sum(each.nbytes() for each in alive))

    monkeypatch.setattr(torch, "empty", allocate)
    Job(1, 1).sync([export()], consume)
    assert len(held) == 20
    assert max(held) // MIB == 8
    # Two tensors to a bucket: the worker's two buckets, the trainer's two, and one tensor more.
    assert max(leads) <= 9
    assert not alive


@pytest.mark.parametrize("other", ["ac", "ba", "a", "abc"])
def test_ranks_that_export_other_names_deliver_nothing(other):
    seen = []

    async def consume(weights):
        async for name, _ in weights:
            seen.append(name)

    streams = [[(name, torch.ones(3)) for name in names] for names in ("ab", other)]
    sent, [received] = Job(2, 1, timeout=1).sync(streams, consume)
    assert "contents" in str(received)
    assert all(isinstance(each, sw.Error) for each in [*sent, received])
    assert seen == []


def test_a_stream_that_breaks_off_fails_the_workers_and_the_next_sync_is_whole():
    def export():
        yield from layers(5)
        raise MemoryError

    job = Job(2, 2, timeout=2)
    sent, received = job.sync([layers(8), export()])
    assert [type(each) for each in sent] == [sw.Timeout, MemoryError]
    assert all(isinstance(each, sw.Error) for each in received)

    weights = layers(8)
    for each in job.sync([weights] * 2)[1]:
        assert_equal(each, weights)


def test_a_worker_that_fails_fails_the_trainers():
    async def consume(weights):
        await anext(weights)
        raise MemoryError

    [sent], _ = Job(1, 1, timeout=1).sync([layers(8)], consume)
    assert isinstance(sent, sw.Timeout)


@pytest.mark.parametrize(
    ("stream", "words"), [([], "exported no weights"), ([("a", None)], "'a' is a NoneType")]
)
def test_a_stream_without_tensors_is_refused(stream, words):
    [sent], _ = Job(1, 0).sync([stream])
    assert isinstance(sent, sw.InvalidArgument)
    assert words in str(sent)


def test_misuse_is_named():
    job = Job(1, 1)
    with pytest.raises(sw.InvalidArgument, match="not made this process a trainer"):
        asyncio.run(job.trainers[0].send_weights([]))
    job.connect()
    with pytest.raises(sw.InvalidArgument, match="not made this process a rollout worker"):
        asyncio.run(keep(job.trainers[0].receive_weights()))
    with pytest.raises(sw.InvalidArgument, match="is_master"):
        job.trainers[0].build_topology(1, 1, [{}, {}])
    with pytest.raises(sw.InvalidArgument, match="must be positive"):
        Job(1, 1, bucket_size=0)


def test_another_release_of_verl_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.10.0")
    with pytest.raises(sw.Unsupported, match=r"fits verl 0\.9, but 0\.10\.0"):
        Job(1, 1)
