"""verify and reshare, as far as Python has a part in them."""

import numpy as np
import pytest

import shardwire as sw


def test_verify_reaches_every_read(volume, client):
    weights = np.arange(1 << 20)
    volume.put("w", weights, copy=False, digest=True)
    with volume.share("model", {"w": weights}, digest=True) as share:
        share.publish(1)
        assert client.get("w", framework="numpy", verify=True).tolist() == weights.tolist()
        weights[1000] = -1  # Too little for a fingerprint to see.
        out = np.zeros_like(weights)
        subscription = client.subscribe("model", {"w": out})
        for read in (
            lambda: client.get("w", verify=True),
            lambda: client.get("w", out=out, verify=True),
            lambda: client.get_async("w", verify=True).wait(),
            lambda: client.get_async("w", out=out, verify=True).wait(),
            lambda: client.get_batch_async({"w": out}, verify=True).wait(),
            lambda: client.fetch_async(["w"], verify=True).wait(),
            lambda: subscription.pull(verify=True),
            lambda: subscription.pull_async(verify=True).wait(),
        ):
            with pytest.raises(sw.VerifyFailed, match="w'"):
                read()
        assert subscription.pull().failovers == 0


def test_a_worker_serves_until_it_retracts(registry, volume, client):
    first, late = np.zeros(6), np.zeros(6)
    serving = client.subscribe("model", {"w": first}, reshare=True, patience=5)
    with volume.share("model", {"w": np.arange(6.0)}) as share:
        share.publish(4)
        serving.pull()
    with sw.Client(registry.address, failover_after=30, listen="127.0.0.1:0") as other:
        with other.subscribe("model", {"w": late}, reshare=True) as joining:
            assert joining.pull(timeout=60).version == 4
        assert late.tolist() == list(range(6))
        serving.retract()
        with pytest.raises(sw.Timeout):
            other.subscribe("model", {"w": late}, reshare=True).pull(timeout=0.2)
