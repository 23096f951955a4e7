"""Every dtype of the installed torch and safetensors moves and reshards, bit for bit."""

import ml_dtypes
import numpy as np
import pytest
import torch

import shardwire as sw
from tensors import DTYPES, random_bits

pytestmark = pytest.mark.filterwarnings("ignore:.*experimental")

# Found and not listed, so that a type which a new release adds fails here.
IN_TORCH = sorted(
    {
        str(value).removeprefix("torch.")
        for value in vars(torch).values()
        if isinstance(value, torch.dtype) and not str(value).startswith("torch.q")
    }
)
ONLY_MOVED = [name for name in IN_TORCH if getattr(torch, name) not in DTYPES]
FP6 = ["float6_e2m3fn_x4", "float6_e3m2fn_x4"]
UNPACKED = ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "int2", "int4", "uint2", "uint4"]


def random_bytes(*shape):
    return random_bits(shape, torch.uint8)


def as_fp6(raw, name):
    return raw.numpy().view([(name, "u1", (3,))])


@pytest.mark.parametrize("name", IN_TORCH)
def test_rows_are_resharded_into_columns(new_volume, client, name):
    dtype = getattr(torch, name)
    whole = random_bits((8, 6), dtype).view(torch.uint8)
    for rank, rows in enumerate(whole.chunk(2)):
        held = sw.layouts.sharded("w", rows.view(dtype), dim=0, rank=rank, world_size=2)
        new_volume().share("m", held, rank=rank, world_size=2, copy=rank == 1).publish(1)
    want = whole.chunk(3, dim=1)[1]
    got = torch.zeros_like(want)
    wanted = sw.layouts.sharded("w", got.view(dtype), dim=1, rank=1, world_size=3)
    client.subscribe("m", wanted).pull(verify=True)
    assert torch.equal(got, want)
    new = client.get("m/w")
    assert (new.dtype, new.shape, client.info("m/w").dtype) == (dtype, (8, 6), name)
    assert torch.equal(new.view(torch.uint8), whole)


@pytest.mark.parametrize("name", ONLY_MOVED)
def test_numpy_and_dlpack_carry_what_only_moves(volume, client, name):
    source = random_bits((3, 4), getattr(torch, name))
    raw = source.view(torch.uint8)
    volume.put("from_torch", source)
    array = client.get("from_torch", framework="numpy")
    assert array.shape == (3, 4)
    assert array.tobytes() == raw.numpy().tobytes()
    assert name in (array.dtype.names or [array.dtype.name])
    volume.put("from_numpy", array)
    assert client.get("from_numpy").dtype == source.dtype

    exported = client.get("from_numpy", framework="dlpack")
    volume.put("from_dlpack", exported)
    back = client.get("from_dlpack")
    assert back.shape == (3, 4)
    assert torch.equal(back.view(torch.uint8), raw)
    if name.endswith(("fnuz", "e8m0fnu", "_x2")):
        assert back.dtype == source.dtype
    else:
        assert not back.is_floating_point()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch exchanges fewer types over DLPack")
@pytest.mark.parametrize(
    "name", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"]
)
def test_dlpack_codes_are_those_of_torch(volume, client, name):
    source = random_bits((3, 4), getattr(torch, name))
    volume.put("w", source)
    got = torch.from_dlpack(client.get("w", framework="dlpack"))
    assert (got.dtype, got.shape) == (source.dtype, source.shape)
    assert torch.equal(got.view(torch.uint8), source.view(torch.uint8))


@pytest.mark.parametrize("name", UNPACKED)
def test_ml_dtypes_with_one_value_a_byte(volume, client, name):
    source = np.array([[0, 1, 1], [1, 0, 1]]).astype(getattr(ml_dtypes, name))
    volume.put("w", source)
    got = client.get("w", slice=sw.Slice((0, 1), (2, 2)), framework="numpy")
    assert got.dtype == source.dtype
    assert got.astype(int).tolist() == [[1, 1], [0, 1]]


@pytest.mark.parametrize("transport", ["local", "tcp"])
@pytest.mark.parametrize("method", ["direct", "span", "pack"])
@pytest.mark.parametrize("copy", [False, True])
def test_elements_of_three_bytes_reshard_every_way(registry, new_volume, transport, method, copy):
    # Several MiB, so that jobs, slots and snapshots are cut at sizes that three does not divide.
    whole = as_fp6(random_bytes(1500, 3 * 1001), FP6[0])
    for rank, rows in enumerate(np.split(whole, 2)):
        held = sw.Part("w", rows, sw.Slice((750 * rank, 0), rows.shape), whole.shape)
        new_volume().share("m", held, rank=rank, world_size=2, copy=copy).publish(1)
    with sw.Client(registry.address, transports=[transport], method=method) as client:
        for got in (np.zeros((1499, 993), whole.dtype), np.zeros((40, 1499), whole.dtype).T):
            wanted = sw.Part("w", got, sw.Slice((1, 5), got.shape))
            client.subscribe("m", wanted).pull(verify=True)
            assert got.tobytes() == whole[1:, 5 : 5 + got.shape[1]].tobytes()


@pytest.mark.parametrize("name", FP6)
def test_fp6_is_bytes_in_torch_and_itself_in_dlpack(volume, client, name):
    raw = random_bytes(4, 15)
    volume.put("w", as_fp6(raw, name))
    volume.put("again", client.get("w", framework="dlpack"))
    info = client.info("again")
    assert (info.dtype, info.shape) == (name, (4, 5))
    assert torch.equal(client.get("again"), raw)
    assert torch.equal(client.get("w", slice=sw.FlatSlice(1, 3)), raw[0, 3:9])
    volume.put("turned", as_fp6(raw, name).T)
    assert torch.equal(client.get("turned"), raw.view(4, 5, 3).transpose(0, 1).reshape(5, 12))
    assert volume.empty((2, 5), name).shape == (2, 15)


@pytest.mark.parametrize("name", ONLY_MOVED)
def test_what_only_moves_is_never_cast(volume, client, name):
    dtype = getattr(torch, name)
    with pytest.raises(sw.InvalidArgument, match=f"cast.*{name}"):
        volume.share("m", {"w": torch.ones(2)}, dtype=dtype)
    volume.share("m", {"w": torch.ones(2), "q": random_bits((2,), dtype)}, dtype="bf16").publish(1)
    assert [client.info(key).dtype for key in ("m/w", "m/q")] == ["bfloat16", name]
