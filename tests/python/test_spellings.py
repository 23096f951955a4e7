"""Arguments as people write them. Each works, or the error names the cause."""

import socket

import numpy as np
import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import shardwire as sw


@pytest.mark.parametrize("dtype", ["bf16", "BF16", "bfloat16", "torch.bfloat16", torch.bfloat16])
def test_dtypes(volume, client, dtype):
    assert volume.empty(np.int64(2), dtype, device=torch.device("cpu", 0)).dtype == torch.bfloat16
    volume.share("m", {"w": torch.ones(2)}, dtype=dtype).publish(1)
    assert client.info("m/w").dtype == "bfloat16"


@pytest.mark.parametrize(
    ("spellings", "shape"),
    [
        (["S(0)", "Shard(0)", "Shard(dim=0)", "Shard(-2)", Shard(0)], (2, 6)),
        (["S(-1)", " shard( dim = 1 ) ", Shard(-1)], (4, 3)),
        (["R", "Replicate()", Replicate()], (4, 6)),
    ],
)
def test_placements(spellings, shape):
    for placement in spellings:
        assert sw.local_shape(sw.MeshSlice([2], [placement], [1]), (4, 6)) == shape


@pytest.mark.parametrize(
    ("placement", "cause"),
    [
        ("Shard(-3)", "names a dim that the shape"),
        ("Shard", "unknown placement 'Shard'"),
        (Replicate, r"is not a placement; .* Replicate\(\)"),
        (0, "0 is not a placement"),
        (None, "None is not a placement"),
    ],
)
def test_wrong_placements(placement, cause):
    with pytest.raises(sw.InvalidArgument, match=cause):
        sw.local_shape(sw.MeshSlice([2], [placement], [1]), (4, 6))


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("host", ["localhost", "[::1]"])
def test_addresses(host):
    if host == "[::1]" and not has_ipv6():
        pytest.skip("this machine has no IPv6 loopback")
    with sw.Registry(listen=f"{host}:0") as registry:
        address = f"{host}:{registry.address.rpartition(':')[2]}"
        with sw.Volume(address) as volume, sw.Client(address, transports="tcp") as client:
            volume.put("k", b"value")
            assert client.get("k") == b"value"


@pytest.mark.parametrize(
    ("address", "cause"), [("::1:0", "needs brackets"), ("localhost", "no port"), (":0", "no host")]
)
def test_wrong_addresses(address, cause):
    with pytest.raises(sw.InvalidArgument, match=cause):
        sw.Registry(listen=address)
