"""Which tensors are taken, and what survives the trip."""

import gc
import itertools
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import shardwire as sw
from processes import eventually
from tensors import DTYPES, INTEGRAL, identical, numbered, random_bits

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(experimental|beta|prototype|invariant|deprecated)"
)

FORMATS = {
    "contiguous": lambda tensor: tensor,
    "channels_last": lambda tensor: tensor.contiguous(memory_format=torch.channels_last),
    "preserve": lambda tensor: tensor.permute(3, 0, 2, 1),
}


class ClaimsToBePinned(torch.Tensor):
    """Memory can really be pinned only where there is CUDA. The flag travels everywhere."""

    def is_pinned(self):
        return True


class Foreign:
    """A tensor of a framework that shardwire has never heard of."""

    def __init__(self, inner):
        self.__dlpack__ = inner.__dlpack__
        self.__dlpack_device__ = inner.__dlpack_device__


class OldForeign(Foreign):
    def __init__(self, inner):
        super().__init__(inner)
        self.__dlpack__ = lambda stream=None: inner.__dlpack__()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_property_survives(volume, client, dtype):
    gradients = [False] if dtype in INTEGRAL else [False, True]
    for order, requires_grad, pinned, copy in itertools.product(
        FORMATS, gradients, [False, True], [False, True]
    ):
        source = FORMATS[order](random_bits((2, 3, 4, 5), dtype)).requires_grad_(requires_grad)
        volume.put("w", source.as_subclass(ClaimsToBePinned) if pinned else source, copy=copy)
        got, info = client.get("w"), client.info("w")
        assert identical(got, source)
        assert (got.stride(), got.requires_grad) == (source.stride(), requires_grad)
        assert got.is_leaf
        assert got.is_pinned() == (pinned and torch.cuda.is_available())
        assert (info.memory_format, info.pinned) == (order, pinned)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="pinning memory needs a CUDA device")
def test_pinned_memory_is_served(volume, client):
    volume.put("w", numbered(4).pin_memory(), copy=False)
    assert client.get("w").is_pinned()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dlpack_carries_every_dtype_in_place(volume, client, dtype):
    source, out = random_bits((4, 6), dtype), random_bits((3, 4), dtype)
    volume.put("w", Foreign(source[:, 1::2]), copy=False)
    source.view(torch.uint8).copy_(random_bits((4, 6), dtype).view(torch.uint8))
    client.get("w", out=Foreign(out.T))
    assert identical(out.T, source[:, 1::2])
    assert identical(torch.from_dlpack(client.get("w", framework="dlpack")), source[:, 1::2])


@pytest.mark.parametrize("dtype", [kind for kind in DTYPES if kind != torch.complex32], ids=str)
def test_numpy_carries_every_dtype_that_it_has(volume, client, dtype):
    source = random_bits((3, 4), dtype)
    volume.put("from_torch", source)
    array = client.get("from_torch", framework="numpy")
    assert f"torch.{array.dtype.name}" == str(dtype)
    volume.put("from_numpy", array)
    assert identical(client.get("from_numpy"), source)


@pytest.mark.parametrize("wrap", [lambda array: array, Foreign, OldForeign])
@pytest.mark.parametrize("index", [np.s_[...], np.s_[::-1, ::-2], np.s_[1:, 2], np.s_[1, 2, ...]])
def test_views_are_read_and_filled_in_place(volume, client, wrap, index):
    source, parent = np.zeros((4, 6)), np.zeros((6, 4)).T
    volume.put("w", wrap(source[index]), copy=False)
    source[...] = np.arange(1, 25).reshape(4, 6)
    client.get("w", out=wrap(parent[index]))
    assert np.array_equal(parent[index], source[index])
    assert np.count_nonzero(parent) == source[index].size


@pytest.mark.parametrize("framework", ["torch", "numpy", "dlpack"])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_scalars_and_empty_tensors(volume, client, framework, shape):
    volume.put("w", numbered(*shape, start=5))
    got = torch.from_dlpack(client.get("w", framework=framework))
    assert identical(got, numbered(*shape, start=5))
    assert torch.from_dlpack(volume.empty(shape, "f32", framework=framework)).shape == shape


def test_sources_may_be_read_only_or_broadcast(volume, client):
    volume.put("scalar", np.float32(3))
    volume.put("array", Foreign(np.broadcast_to(np.arange(3, dtype=np.float32), (2, 3))))
    volume.put("expanded", numbered(3).expand(2, 3))
    assert client.get("scalar") == 3
    assert identical(client.get("array"), client.get("expanded"))
    assert identical(client.get("array"), numbered(3).repeat(2, 1))


def test_destinations_may_not(volume, client):
    volume.put("w", numbered(2))
    frozen = np.frombuffer(bytes(8), np.float32)
    for out in (frozen, Foreign(frozen)):
        with pytest.raises(sw.InvalidArgument, match="read-only"):
            client.get("w", out=out)
    assert not frozen.any()
    with pytest.raises(sw.InvalidArgument, match="overlap"):
        client.get("w", out=torch.zeros(1).expand(2))


def fake_tensor():
    with FakeTensorMode():
        return torch.ones(2)


def freed_tensor():
    tensor = numbered(8)[4:]
    tensor.untyped_storage().resize_(0)
    return tensor


def on_device(device_type):
    tensor = Foreign(numbered(2))
    tensor.__dlpack_device__ = lambda: (device_type, 0)
    return tensor


class ClaimsToBeOnCuda(torch.Tensor):
    is_cuda = True


REFUSED = [
    ("sparse_coo", lambda: torch.eye(2).to_sparse()),
    ("sparse_csr", lambda: torch.eye(2).to_sparse_csr()),
    ("sparse_csc", lambda: torch.eye(2).to_sparse_csc()),
    ("sparse_bsr", lambda: torch.eye(2).to_sparse_bsr((1, 1))),
    ("sparse_bsc", lambda: torch.eye(2).to_sparse_bsc((1, 1))),
    ("nested", lambda: torch.nested.nested_tensor([numbered(1), numbered(2)])),
    ("resolve_conj", lambda: torch.ones(2, dtype=torch.complex64).conj()),
    ("resolve_neg", lambda: torch.ones(2, dtype=torch.complex64).conj().imag),
    ("meta", lambda: torch.ones(2, device="meta")),
    ("FakeTensor", fake_tensor),
    ("freed", freed_tensor),
    (
        "qint8 tensor keeps its scales",
        lambda: torch.quantize_per_tensor(numbered(2), 0.1, 0, torch.qint8),
    ),
    ("float8_e4m3 ", lambda: np.zeros(2, ml_dtypes.float8_e4m3)),
    ("void16", lambda: np.zeros(2, [("bits8", "u1"), ("more", "u1")])),
    ("object", lambda: np.zeros(2, object)),
    ("byte-swapped", lambda: np.zeros(2, np.dtype("f4").newbyteorder())),
    ("byte order", lambda: Foreign(np.zeros(2, np.dtype("f4").newbyteorder()))),
    ("whole elements", lambda: np.zeros(2, "f4,u1")["f0"]),
    ("mask", lambda: np.ma.zeros(2)),
    ("CUDA", lambda: numbered(2).as_subclass(ClaimsToBeOnCuda)),
    ("CUDA", lambda: on_device(2)),
    ("device type 7", lambda: on_device(7)),
]


@pytest.mark.parametrize(("cause", "make"), REFUSED, ids=[cause for cause, _ in REFUSED])
def test_what_would_be_misread_is_refused(volume, client, cause, make):
    kind = sw.InvalidArgument if cause in ("meta", "freed") else sw.Unsupported
    with pytest.raises(kind, match=f"cannot publish 'w'.*{cause}"):
        volume.put("w", make())
    with pytest.raises(kind, match=f"cannot read 'w'.*{cause}"):
        client.get("w", out=make())
    with pytest.raises(kind, match=cause):
        volume.share("model", {"w": make()})


def test_numpy_has_no_complex32(volume, client):
    volume.put("w", random_bits((2,), torch.complex32))
    with pytest.raises(sw.Unsupported, match="NumPy has no complex32"):
        client.get("w", framework="numpy")


def test_a_tensor_is_held_exactly_while_it_is_served(volume, client):
    array = np.arange(5.0)
    alive = weakref.ref(array)
    volume.put("w", array, copy=False)
    del array
    gc.collect()
    assert alive() is not None
    assert client.get("w").tolist() == [0, 1, 2, 3, 4]
    client.delete_key("w")
    eventually(lambda: alive() is None)


def test_tensors_outlive_what_made_them(volume, client):
    mine = volume.empty((1 << 20,), np.uint8)
    mine[:] = 3
    volume.put("w", mine, copy=False)
    got = client.get("w")
    client.close()
    volume.close()
    assert isinstance(mine, np.ndarray)
    assert mine.sum() == got.sum() == 3 << 20
