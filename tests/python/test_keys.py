"""put, get and the calls around them."""

import logging
import pickle

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import shardwire as sw
from processes import eventually
from tensors import identical, numbered


def put_row_shards(new_volume, whole, count, **options):
    for rank, rows in enumerate(whole.chunk(count)):
        mine = sw.MeshSlice(mesh=(count,), placements=["S(0)"], coordinate=(rank,))
        new_volume().put("w", rows, slice=mine, global_shape=whole.shape, **options)


def test_every_kind_of_slice_is_read_across_shards(new_volume, client):
    whole = numbered(8, 6)
    put_row_shards(new_volume, whole, 2)
    cases = {
        None: whole,
        sw.Slice(offsets=(2, 1), shape=(4, 3)): whole[2:6, 1:4],
        sw.FlatSlice(start=5, stop=40): whole.flatten()[5:40],
        sw.MeshSlice((2, 2), ["SS(0,2)", "S(1)"], (1, 0)): whole[[2, 3, 6, 7], :3],
    }
    for wanted, expected in cases.items():
        assert identical(client.get("w", slice=wanted), expected)
        out = torch.zeros(sw.local_shape(wanted, whole.shape))
        assert client.get("w", slice=wanted, out=out) is out
        assert identical(out, expected)


def test_placements_may_be_those_of_torch():
    placements = [_StridedShard(0, split_factor=2), Shard(-1), Replicate()]
    expected = sw.MeshSlice((2, 2, 2), ["SS(0,2)", "S(-1)", "R"], (0, 1, 0))
    assert sw.MeshSlice([2, 2, 2], placements, [0, 1, 0]) == expected


def test_other_placements_are_refused_by_name():
    class Ragged(Shard):
        pass

    with pytest.raises(sw.InvalidArgument, match="Partial"):
        sw.MeshSlice((2,), [Partial()], (0,))
    with pytest.raises(sw.InvalidArgument, match="Ragged"):
        sw.MeshSlice((2,), [Ragged(0)], (0,))


def test_batches_take_nested_dicts_and_bytes(volume, client):
    volume.put_batch({"layers": [{"w": numbered(2)}, {"w": numbered(3)}], "note": b"hi"}, version=4)
    assert client.keys() == ["layers.0.w", "layers.1.w", "note"]
    assert (client.keys(prefix="lay"), client.num_keys()) == (["layers.0.w", "layers.1.w"], 3)

    out = {"layers": {0: {"w": torch.zeros(2)}, 1: {"w": torch.zeros(3)}}}
    report = client.get_batch(out)
    assert identical(out["layers"][1]["w"], numbered(3))
    assert (report.version, report.useful_bytes, report.transport) == (4, 20, "local")
    assert pickle.loads(pickle.dumps(report)) == report

    fetched = client.fetch({"note": None, "layers.1.w": sw.Slice((1,), (2,))})
    assert fetched.values["note"] == b"hi"
    assert identical(fetched.values["layers.1.w"], numbered(3)[1:])
    assert fetched.versions == {"note": 4, "layers.1.w": 4}


@pytest.mark.parametrize("value", [b"", b"\0\xff", bytearray(b"ab"), memoryview(b"abcd")[::2]])
def test_bytes_come_back_as_bytes(volume, client, value):
    volume.put("value", value)
    assert client.get("value") == bytes(value)
    assert client.info("value").kind == "bytes"


def test_put_copies_unless_told_not_to(volume, client):
    copied, in_place = torch.zeros(4), volume.empty((4,), torch.float32).zero_()
    volume.put("copied", copied)
    volume.put("in_place", in_place, copy=False)
    copied += 1
    in_place += 1
    assert (client.get("copied").sum(), client.get("in_place").sum()) == (0, 4)


def test_info_wait_and_delete(new_volume, client):
    put_row_shards(new_volume, numbered(4, 2), 2, version=2**64 - 1)
    info = client.wait("w", min_version=2**64 - 1)
    assert info == client.info("w") == client.list()[0]
    assert (info.dtype, info.shape, info.version) == ("float32", (4, 2), 2**64 - 1)
    assert {shard.slice for shard in info.shards} == {"[0:2, 0:2]", "[2:4, 0:2]"}
    assert client.exists("w")
    assert client.delete_key("w")
    assert not client.exists("w")
    assert not client.delete_key("w")
    with pytest.raises(sw.Timeout, match="'w'"):
        client.wait("w", timeout=0)


@pytest.mark.parametrize("method", ["direct", "span", "pack"])
def test_a_named_transport_and_method_are_used(registry, volume, method):
    volume.put("w", numbered(64, 64))
    out = torch.zeros(64, 8)
    with sw.Client(registry.address, transports=["local"], method=method) as client:
        report = client.get_batch([sw.Part("w", out, sw.Slice((0, 8), (64, 8)))])
    assert identical(out, numbered(64, 64)[:, 8:16])
    assert (report.transport, report.method) == ("local", method)
    assert report.sources[0].source == volume.address


def test_the_engine_raises_typed_errors(registry, volume, client):
    volume.put("half", numbered(2), slice=sw.Slice((0,), (2,)), global_shape=(4,))
    assert "2:4" in client.list()[0].missing
    with pytest.raises(sw.Incomplete, match="2:4"):
        client.get("half")
    with pytest.raises(sw.KeyNotFound, match="nothing") as caught:
        client.get("nothing")
    assert not caught.value.partial
    with pytest.raises(sw.LimitExceeded):
        volume.put("k" * 1_000_000, b"")
    with pytest.raises(sw.AuthFailed):
        sw.Client(registry.address, token="another").keys()
    with pytest.raises(sw.Error, match="in use"):
        sw.Registry(listen=registry.address)
    registry.close()
    with pytest.raises(sw.PeerLost):
        client.keys(timeout=1)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("a version must be", lambda volume, _: volume.put("w", numbered(1), version=-1)),
        ("a version must be", lambda volume, _: volume.put("w", numbered(1), version=1.5)),
        ("a key must be a string", lambda volume, _: volume.put(3, numbered(1))),
        ("'w'.*list is not a tensor", lambda volume, _: volume.put("w", [1, 2])),
        ("bytes have no slice", lambda volume, _: volume.put("w", b"", slice=sw.FlatSlice(0, 0))),
        ("the key 'a.b'", lambda volume, _: volume.put_batch({"a.b": b"", "a": {"b": b""}})),
        ("not a Tensor", lambda volume, _: volume.put_batch(numbered(2))),
        ("unknown dtype", lambda volume, _: volume.empty((1,), "float99")),
        ("not a dtype", lambda volume, _: volume.empty((1,), float)),
        ("Slice, MeshSlice or FlatSlice", lambda _, client: client.get("w", slice=slice(1))),
        ("unknown framework", lambda _, client: client.get("w", framework="abacus")),
        ("timeout", lambda _, client: client.get("w", timeout=-1)),
        ("not strs", lambda _, client: client.get_batch(["w"])),
        ("use get", lambda _, client: client.fetch("w")),
        ("64-bit integer", lambda *_: sw.Slice((2**63,), (1,))),
        ("must be a list", lambda *_: sw.MeshSlice((2,), "S(0)", (0,))),
        ("must be a list", lambda *_: sw.MeshSlice((2,), None, (0,))),
        ("Registry.address.*not Volume", lambda volume, _: sw.Client(volume)),
        ("Registry.address.*not NoneType", lambda *_: sw.Volume(None)),
        ("listen must be a string", lambda *_: sw.Registry(listen=("127.0.0.1", 0))),
        ("token must be a string, not bytes$", lambda *_: sw.Registry(token=b"secret")),
        ("method must be", lambda volume, _: sw.Client(volume.address, method=None)),
        ("transports must be", lambda volume, _: sw.Client(volume.address, transports=3)),
        ("each name in devices", lambda volume, _: sw.Client(volume.address, devices=[0])),
        ("timeout must be a number", lambda _, client: client.get("w", timeout="1")),
        ("timeout must be a number", lambda _, client: client.get_async("w").wait("1")),
        ("timeout must be a number", lambda _, client: client.get_async("w").done(None)),
        ("a key must be a string", lambda _, client: client.get(["w"])),
        ("not valid Unicode", lambda _, client: client.get("\udc80")),
        ("keys must be", lambda _, client: client.fetch(3)),
        ("copy must be", lambda volume, _: volume.put("w", b"", copy="no")),
        ("strict must be", lambda _, client: client.subscribe("m", {}, strict=None)),
        ("name must be", lambda volume, _: volume.share({}, "m")),
        ("run must be", lambda volume, _: volume.share("m", {}, run=3)),
        ("patience must be", lambda volume, _: volume.share("m", {}, patience=None)),
        ("must be a dict", lambda volume, _: volume.share("m", {}, dtype_overrides=["w"])),
        ("'a.lr'.*leave it out", lambda volume, _: volume.share("m", {"a": {"lr": 0.1}})),
        ("'a'.*state_dict", lambda volume, _: volume.share("m", {"a": torch.nn.ReLU()})),
        ("state_dict", lambda volume, _: volume.put_batch(torch.nn.Sequential())),
        (r"dict\(\)", lambda volume, _: volume.put_batch({"w": b""}.items())),
        ("Parts in a list", lambda volume, _: volume.put_batch({"w": sw.Part("w", b"")})),
        ("needs a tensor", lambda *_: sw.layouts.transposed("w", [[1]])),
    ],
)
def test_bad_arguments_are_named(volume, client, message, call):
    with pytest.raises(sw.InvalidArgument, match=message):
        call(volume, client)


def test_the_engine_logs_to_logging(registry, new_volume, caplog):
    caplog.set_level(logging.DEBUG, logger="shardwire")
    new_volume(transports="tcp").put("w", numbered(2))
    with sw.Client(registry.address) as client:
        client.get("w")
    eventually(lambda: any("tcp" in message for message in caplog.messages))
    assert {record.name for record in caplog.records} == {"shardwire"}
