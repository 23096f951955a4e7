"""`dtype=` gives the very bits that torch's `.to()` gives."""

import functools
import itertools

import pytest
import torch

from tensors import FLOATING, identical, random_bits

INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_integers(tensor):
    return tensor.view(INTEGER_OF_SIZE[tensor.itemsize])


def every_value(dtype):
    return torch.arange(256**dtype.itemsize).to(INTEGER_OF_SIZE[dtype.itemsize]).view(dtype)


@functools.cache
def inputs(dtype):
    """All values of a narrow type. For a wide one, those at and around every rounding boundary."""
    if dtype.itemsize <= 2:
        return every_value(dtype)
    points = [torch.tensor([464, 480, 61440, 65520, 65536, 3.4e38, 3.5e38, 1e300]).double()]
    for narrow in FLOATING[2:]:
        values = every_value(narrow).double().sort().values
        points += [values, (values[1:] + values[:-1]) / 2]
    exact = as_integers(torch.cat([*points, -points[0]]).to(dtype))
    nearby = torch.cat([exact - 1, exact, exact + 1]).view(dtype)
    torch.manual_seed(1)
    return torch.cat([nearby, random_bits((100_000,), dtype), torch.randn(100_000, dtype=dtype)])


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FLOATING, 2)), ids=str)
def test_casts_match_torch(volume, client, source, target):
    values = inputs(source)
    with volume.share("model", {"w": values}, dtype=target) as share:
        share.publish(1)
        got = client.get("model/w")
    expected = values.to(target)
    # A NaN stays one. Its sign and payload are not compared: torch's own vary by code path.
    nan = expected.double().isnan()
    assert torch.equal(got.double().isnan(), nan)
    assert torch.equal(as_integers(got)[~nan], as_integers(expected)[~nan])


def test_only_floating_tensors_are_cast_and_keys_can_be_exempt(volume, client):
    state = {
        "w": torch.tensor([7.001, 7.002]),
        "layers.0.router": torch.tensor([7.001, 7.002]),
        "layers.0.scale": torch.tensor([7.001, 7.002]),
        "steps": torch.tensor([257]),
    }
    overrides = {"*.router": None, "layers.0.scale": "fp16"}
    with volume.share("model", state, dtype=torch.bfloat16, dtype_overrides=overrides) as share:
        share.publish(1)
        got = client.fetch(f"model/{key}" for key in state).values
    assert identical(got["model/w"], state["w"].bfloat16())
    assert identical(got["model/layers.0.scale"], state["w"].half())
    assert identical(got["model/layers.0.router"], state["layers.0.router"])
    assert identical(got["model/steps"], state["steps"])
