"""`dtype=` gives the very bits that torch's `.to()` gives."""

import functools
import itertools

import pytest
import torch

import shardwire as sw
from tensors import FLOATING, identical, random_bits

INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_integers(tensor):
    return tensor.view(INTEGER_OF_SIZE[tensor.itemsize])


def every_value(dtype):
    return torch.arange(256**dtype.itemsize).to(INTEGER_OF_SIZE[dtype.itemsize]).view(dtype)


def cast(values, target):
    """From float64, releases of torch after 2.13 round once, and so may differ in the last bit."""
    return values.float().to(target)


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
    overflows = cast(values, target).double().isinf() & values.double().isfinite()
    for value in as_integers(values)[overflows][:: max(1, int(overflows.sum()) // 3)]:
        share = volume.share("model", {"w": value.view(source)}, dtype_overrides={"w": target})
        with share, pytest.raises(sw.InvalidArgument, match=r"'w'.*infinity"):
            share.publish(1)
    values = as_integers(values)[~overflows].view(source)
    with volume.share("model", {"w": values}, dtype_overrides={"w": target}) as share:
        share.publish(1)
        got = client.get("model/w")
    expected = cast(values, target)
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


def test_quantised_tensors_and_their_scales_are_never_cast(volume, client):
    kept = {
        "up.weight": torch.randn(4, 4).to(torch.float8_e4m3fn),
        "up.weight_scale_inv": torch.rand(1, 1),
        "lone.weight": torch.randn(4, 4).to(torch.float8_e5m2),
        "gptq.qweight": torch.ones(4, 4, dtype=torch.int32),
        "gptq.scales": torch.rand(4),
        "nf4.weight": torch.ones(8, dtype=torch.uint8),
        "nf4.weight.absmax": torch.rand(4),
        "packed.weight": torch.randn(8, 1).half(),
        "packed.weight.quant_state.bitsandbytes__nf4": torch.ones(8, dtype=torch.uint8),
        "attention.k_scale": torch.rand(()),
    }
    cast = {"up.bias": torch.rand(4), "norm.scale": torch.rand(4)}
    with volume.share(
        "model", kept | cast, dtype="bf16", dtype_overrides={"up.*": "bf16"}
    ) as share:
        share.publish(1)
        assert all(identical(client.get(f"model/{key}"), kept[key]) for key in kept)
        assert all(identical(client.get(f"model/{key}"), cast[key].bfloat16()) for key in cast)
    for key in ("up.weight", "up.weight_scale_inv"):
        with pytest.raises(sw.InvalidArgument, match=f"cannot cast '{key}'"):
            volume.share("model", kept, dtype_overrides={key: "bf16"})


def test_an_override_that_matches_no_key_is_named(volume):
    with pytest.raises(sw.InvalidArgument, match=r"'\*\.gaet'.*nearest is 'mlp.gate'"):
        volume.share("model", {"mlp.gate": torch.ones(2)}, dtype_overrides={"*.gaet": None})


@pytest.mark.parametrize("pattern", ["head", "haed"])
def test_an_override_may_match_on_another_rank(new_volume, client, pattern):
    for rank, key in enumerate(("embedding", "module.head")):
        options = {"rank": rank, "world_size": 2, "dtype_overrides": {pattern: "f16"}}
        new_volume().share("model", {key: torch.ones(2)}, **options).publish(1)
    if pattern == "head":
        assert client.get("model/head").dtype == torch.float16
    else:
        with pytest.raises(sw.InvalidArgument, match="'haed' in dtype_overrides"):
            client.get("model/embedding")
