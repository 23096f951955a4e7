"""torchstore's calls, with real processes. What they return and raise was seen in torchstore."""

import asyncio
import copy
import dataclasses
import enum
import os
import pickle
import subprocess
import sys
from collections import Counter, OrderedDict
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor

import shardwire.integrations.torchstore as ts
from processes import PATIENCE, eventually
from shardwire.integrations.torchstore import _shard_versions

run = asyncio.run
VARIABLE = "SHARDWIRE_TORCHSTORE"
WHOLE = torch.arange(35.0).reshape(5, 7)


@pytest.fixture
def store():
    """The variable through which a process that is already running finds it."""
    run(ts.initialize())
    yield os.environ[VARIABLE]
    run(ts.shutdown())
    assert VARIABLE not in os.environ


def in_store(store, function, *arguments):
    os.environ[VARIABLE] = store
    return run(function(*arguments))


def assert_same(got, expected):
    """Equal, and of the same types all the way down."""
    assert type(got) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    elif isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for inner, original in zip(got, expected, strict=True):
            assert_same(inner, original)
    elif isinstance(expected, float | complex):
        assert repr(got) == repr(expected)
    else:
        assert got == expected


def test_plain_values_keep_their_exact_types(store):
    values = [
        *(None, True, 0, -1, 2**64, -(10**5000), 1.0, 0.1, -0.0, float("nan"), float("-inf"), 1j),
        *("", "a\n\0\ud800é", b"", b"\n\xff", bytearray(b"x"), [], (), {}, ["bytes", 3]),
        {1: "int", "1": "text", (1, 2.5): [b"a", (None, b"bc")], None: {False: ()}},
        *({1, "a"}, frozenset([2]), OrderedDict(b=1, a=2), Counter([3, 3])),
        *(torch.Size([2]), torch.bfloat16, torch.device("cuda:1")),
        [WHOLE.t().bfloat16(), torch.tensor(True), torch.empty(0, 3), torch.tensor([1j]).conj()],
    ]
    entries = {f"v{index}": value for index, value in enumerate(values)}
    run(ts.put_batch(entries))
    assert_same(run(ts.get_batch(list(entries))), entries)


@dataclasses.dataclass
class Point:
    x: object


def test_other_objects_are_refused_and_nothing_is_stored(store):
    level = enum.IntEnum("Level", "LOW").LOW
    for value in (Point(1), [{"deep": len}], level, np.float64(1), np.ones(2)):
        with pytest.raises(TypeError, match=r"cannot put 'bad'.*register_serializer"):
            run(ts.put_batch({"good": 1, "bad": value}))
    cycle = []
    cycle.append(cycle)
    with pytest.raises(ValueError, match="holds itself"):
        run(ts.put("bad", cycle))
    assert run(ts.keys()) == []


async def put_points():
    ts.register_serializer(Point, lambda point: point.x, Point)
    ts.register_serializer(object, pickle.dumps, pickle.loads)
    await ts.put_batch({"point": [Point((Point(2), b"x"))], "pickled": range(3)})


async def get_point():
    ts.register_serializer(Point, lambda point: point.x, Point)
    with pytest.raises(TypeError, match="register_serializer for class object"):
        await ts.get("pickled")
    ts.register_serializer(object, pickle.dumps, pickle.loads)
    return await ts.get_batch(["point", "pickled"])


def test_both_ends_must_ask_for_a_serializer(store, new_process):
    new_process().call(in_store, store, put_points)
    with pytest.raises(TypeError, match="register_serializer for class Point"):
        run(ts.get("point"))
    got = new_process().call(in_store, store, get_point)
    assert got == {"point": [Point((Point(2), b"x"))], "pickled": range(3)}


def test_tensors_are_copied_and_read_whole_sliced_or_in_place(store):
    source = torch.nn.Parameter(WHOLE.clone())
    run(ts.put("w", source))
    source.data += 1
    assert_same(run(ts.get("w")), WHOLE)
    assert not run(ts.get("w")).requires_grad
    box = ts.TensorSlice((1, 2), (), (5, 7), (2, 3), ())
    assert_same(run(ts.get("w", tensor_slice_spec=box)), WHOLE[1:3, 2:5])
    for out in (torch.empty(3, 2).t(), torch.nn.Parameter(torch.empty(2, 3).double())):
        assert run(ts.get("w", out, box)) is out
        assert out.tolist() == WHOLE[1:3, 2:5].tolist()


def test_keys_match_by_dotted_prefix_and_can_be_replaced_and_deleted(store):
    run(ts.put_batch(dict.fromkeys(["a", "a.b", "a.b.c", "a.bc", "ab", "a/b"], WHOLE)))
    assert run(ts.keys("a")) == ["a", "a.b", "a.b.c", "a.bc"]
    assert run(ts.keys("a.b")) == ["a.b", "a.b.c"]
    run(ts.put("a", "text"))
    assert run(ts.get("a")) == "text"
    run(ts.delete("a"))
    run(ts.delete_batch(["ab", "ab", "a.bc", "never"]))
    assert run(ts.keys()) == ["a.b", "a.b.c", "a/b"]
    assert (run(ts.exists("a.b")), run(ts.exists("a"))) == (True, False)


def test_bad_calls_raise_and_fill_nothing(store):
    run(ts.put_state_dict({"w": WHOLE, "n": 1}, "s"))
    out = torch.zeros(5, 7)
    for error, call in [
        (KeyError, ts.get("no")),
        (KeyError, ts.delete("no")),
        (KeyError, ts.get_batch({"s/w": out, "no": None})),
        (KeyError, ts.get_batch({"s/w": out, "no": out.clone()})),
        (KeyError, ts.get_state_dict("no", {"w": out}, direct_rdma=True)),
        (ValueError, ts.get("s/w", out[1:])),
        (ValueError, ts.get("s/n", out)),
        (ValueError, ts.get("s/w", out, ts.TensorSlice((0, 0), (), (5, 7), (2, 2), ()))),
        (ValueError, ts.get_batch([])),
        (ValueError, ts.get_batch(["s/w", "s/w"])),
        (ValueError, ts.put_state_dict({"a.b": 1, "a": {"b": 2}}, "t")),
        (ValueError, ts.put_state_dict({"MAPPING": 1}, "t")),
        (TypeError, ts.get("s/w", [])),
        (TypeError, ts.put(1, 1)),
        (TypeError, ts.get_batch(("s/w",))),
        (TypeError, ts.delete_batch("s/w")),
        (TypeError, ts.put_state_dict({"n": 1}, "t", direct_rdma=True)),
        (AssertionError, ts.put_batch({})),
        (AssertionError, ts.get_state_dict("s", {"w": out})),
        (AssertionError, ts.get_state_dict("s", direct_rdma=True)),
        (AssertionError, ts.put_state_dict(None, "t", direct_rdma=True)),
        (RuntimeError, ts.get_state_dict("no")),
        (RuntimeError, ts.get("s/w", store_name="other")),
        (RuntimeError, ts.initialize()),
        (RuntimeError, ts.initialize(2, store_name="other")),
        (RuntimeError, ts.initialize_spmd(store_name="other")),
    ]:
        with pytest.raises(error):
            run(call)
    assert not out.any()


def test_stores_of_different_names_are_apart(store):
    run(ts.initialize(2, ts.LocalRankStrategy(), "other"))
    run(ts.put("k", 1))
    run(ts.put("k", 2, "other"))
    assert run(run(ts.client("other")).get("k")) == 2
    run(ts.shutdown("other"))
    assert run(ts.get("k")) == 1


def test_concurrent_puts_take_effect_in_order(store):
    async def race():
        await asyncio.gather(*(ts.put("k", step) for step in range(20)))
        return await ts.get("k")

    assert run(race()) == 19


class Training:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1)
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2])

    def step(self):
        self.optimizer.zero_grad()
        self.model(WHOLE[:, :3].sin()).pow(3).sum().backward()
        self.optimizer.step()
        self.schedule.step()
        return self.state()

    def state(self):
        return {name: part.state_dict() for name, part in vars(self).items()}


async def resume_training():
    training = Training(seed=1)
    for name, state in (await ts.get_state_dict("checkpoint")).items():
        getattr(training, name).load_state_dict(state)
    training.step()
    return pickle.dumps(training.step())


def test_another_process_resumes_training_from_a_state_dict(store, new_process):
    training = Training(seed=0)
    state = training.step()
    run(ts.put_state_dict(state, "checkpoint"))
    got = run(ts.get_state_dict("checkpoint"))
    assert_same(got, state)
    assert got["model"]._metadata == state["model"]._metadata
    assert run(ts.get("checkpoint/optimizer.param_groups.0.betas")) == (0.9, 0.999)

    resumed = pickle.loads(new_process().call(in_store, store, resume_training))
    training.step()
    assert_same(resumed, training.step())


def test_a_state_dict_is_cast_and_fills_the_tensors_that_it_is_given(store):
    state = {"w": WHOLE / 3, "norm": {"w": WHOLE / 3}, "ids": [torch.tensor(7)], "step": 4}
    run(ts.put_state_dict(state, "s", transfer_dtype=torch.half, preserve_dtype_keys={"norm.w"}))
    assert_same(run(ts.get_state_dict("s")), state | {"w": state["w"].half()})
    own = {"w": torch.zeros(5, 7), "step": 0, "extra": torch.zeros(1)}
    got = run(ts.get_state_dict("s", own, strict=False))
    assert_same(got, state | {"w": state["w"].half().float()})
    assert (got["w"] is own["w"], own["step"]) == (True, 0)


def sharded(whole, ranks, *placements):
    return distribute_tensor(whole, DeviceMesh("cpu", ranks), placements, src_data_rank=None)


async def reshard():
    rank, grid = dist.get_rank(), [[0, 1], [2, 3]]
    for step in range(3):
        whole = WHOLE + step
        source = {
            "rows": sharded(whole, [0, 1, 2, 3], Shard(0)),
            "nested": [sharded(whole, grid, Replicate(), Shard(1)), step],
            "same": sharded(whole, grid, Replicate(), Replicate()),
        }
        await ts.put_state_dict(source, "s", transfer_dtype=torch.half)
        dist.barrier()
        own = sharded(torch.zeros(5, 7), grid, Shard(1), Shard(0))
        wanted = {"rows": own, "nested": [own.clone(), None], "same": own.clone()}
        got = await ts.get_state_dict("s", wanted)
        assert (got["rows"] is own, got["nested"][1]) == (True, step)
        for tensor in (own, wanted["nested"][0], wanted["same"]):
            assert_same(tensor.to_local(), whole.chunk(2, 1)[rank // 2].chunk(2)[rank % 2])
        dist.barrier()


def test_a_state_dict_of_dtensors_is_resharded_at_each_step(store, ranks):
    ranks.run(in_store, store, reshard)
    assert_same(run(ts.get("s/rows")), (WHOLE + 2).half())


async def put_shards(putters, step, mesh=(0, 1, 2, 3), placements=None):
    tensor = sharded(WHOLE + step, mesh, *(placements or [Shard(0)]))
    if dist.get_rank() in putters:
        await ts.put("w", tensor)


def test_shards_of_different_steps_never_mix(store, ranks):
    ranks.run(in_store, store, put_shards, [0, 1], 0)
    assert (run(ts.exists("w")), run(ts.keys())) == (False, ["w"])
    with pytest.raises(KeyError):
        run(ts.get("w"))
    for putters, step, readable in [([2, 3], 0, 0), ([0, 1], 1, 0), ([2, 3], 1, 1)]:
        ranks.run(in_store, store, put_shards, putters, step)
        assert_same(run(ts.get("w")), WHOLE + readable)


def test_replicas_may_lag(store, ranks):
    layout = [[0, 1], [2, 3]], [Replicate(), Shard(0)]
    leaders, laggards = [0, 1], [2, 3]
    order = [(leaders, 0), (leaders, 1), (laggards, 0), (laggards, 1), (laggards, 2), (leaders, 2)]
    for (putters, step), readable in zip(order, [0, 1, 1, 1, 2, 2], strict=True):
        ranks.run(in_store, store, put_shards, putters, step, *layout)
        assert_same(run(ts.get("w")), WHOLE + readable)


def test_meshes_may_take_turns_with_a_key(store, ranks):
    for step, mesh in enumerate([(0, 1), (2, 3), (0, 1), (0, 1, 2, 3), (2, 3), (2, 3)]):
        ranks.run(in_store, store, put_shards, mesh, step, mesh)
        assert_same(run(ts.get("w")), WHOLE + step)


async def put_many_keys():
    with mock.patch.object(_shard_versions, "_MOST_KEYS", 2):
        for step in range(8):
            tensor = sharded(WHOLE + step, [0, 1, 2, 3], Shard(0))
            await ts.put_batch({"w": tensor, f"step.{step}": tensor})
            dist.barrier()
            assert_same(await ts.get("w"), WHOLE + step)
            dist.barrier()


def test_ranks_stay_in_step_when_they_forget_old_keys(store, ranks):
    ranks.run(in_store, store, put_many_keys)


async def train_in_place(step):
    if step == 0:
        train_in_place.state = {name: sharded(WHOLE / 3, [0, 1, 2, 3], Shard(0)) for name in "wn"}
        options = {"transfer_dtype": torch.half, "preserve_dtype_keys": {"n"}}
        await ts.put_state_dict(train_in_place.state, "p", direct_rdma=True, **options)
    else:
        for tensor in train_in_place.state.values():
            tensor.mul_(2)
        await ts.put_state_dict(None, "p", direct_rdma=True)


def test_direct_rdma_follows_the_trainers_memory(store, ranks):
    for step in range(3):
        ranks.run(in_store, store, train_in_place, step)
        own = {name: torch.zeros(5, 7) for name in "wn"}
        assert run(ts.get_state_dict("p", own, direct_rdma=True)) is own
        exact = WHOLE / 3 * 2**step
        assert_same(own, {"w": exact.half().float(), "n": exact})


def test_direct_rdma_follows_an_optimizer(store):
    trainer, worker = Training(seed=0), Training(seed=1)
    for _ in range(3):
        state = copy.deepcopy(trainer.step()["model"])
        run(ts.put_state_dict(trainer.model.state_dict(), "p", direct_rdma=True))
        run(ts.get_state_dict("p", worker.model.state_dict(), direct_rdma=True))
        assert_same(worker.model.state_dict(), state)


def test_values_end_with_the_process_that_put_them(store, new_process):
    putter = new_process()
    putter.call(in_store, store, ts.put, "k", 1)
    assert run(ts.get("k")) == 1
    putter.close()
    eventually(lambda: not run(ts.exists("k")))
    with pytest.raises(KeyError, match="the process that put it has ended"):
        run(ts.get("k"))


def test_any_process_ends_the_store_for_all_and_it_can_start_again(store, new_process):
    first, second = new_process(), new_process()
    second.call(in_store, store, ts.put, "k", 1)
    first.call(in_store, store, ts.shutdown)
    run(ts.shutdown())
    with pytest.raises(AssertionError, match="RuntimeError: the store 'torchstore' has been shut"):
        second.call(in_store, store, ts.get, "k")
    run(ts.initialize())
    assert second.call(in_store, os.environ[VARIABLE], ts.keys) == []


SPMD_PROGRAM = """
import asyncio, multiprocessing, os
import shardwire.integrations.torchstore as ts

def child(rank):
    assert asyncio.run(ts.get(f"from.{rank}")) == rank

async def main(rank):
    for is_last in (False, True):
        await ts.initialize_spmd(ts.LocalRankStrategy())
        assert not await ts.exists(f"from.{rank}")
        await ts.put(f"from.{rank}", rank)
        if rank == 0:
            while not await ts.exists("from.1"):
                await asyncio.sleep(0.01)
            reader = multiprocessing.get_context("fork").Process(target=child, args=(1,))
            reader.start()
            reader.join()
            print("child", reader.exitcode)
        if rank == 1 or not is_last:  # Rank 0's exit ends the store too.
            await ts.shutdown()  # Rank 1 serves until then.

asyncio.run(main(int(os.environ["RANK"])))
"""


def test_torchrun_ranks_and_their_children_find_the_store(tmp_path):
    (tmp_path / "job.py").write_text(SPMD_PROGRAM)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launch, *meeting, tmp_path / "job.py"]
    assert subprocess.check_output(command, text=True, timeout=PATIENCE) == "child 0\n" * 2
