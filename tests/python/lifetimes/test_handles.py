"""Calls in the background, and calls from threads."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardwire as sw
from processes import eventually
from tensors import identical, numbered


@pytest.fixture
def out():
    return torch.zeros(4)


@pytest.fixture
def share(volume):
    return volume.share("model", {"w": numbered(4, start=1)})


@pytest.fixture
def subscription(client, out):
    return client.subscribe("model", {"w": out})


def test_every_read_has_a_twin(volume, client, out):
    volume.put("w", numbered(4))
    handle = client.get_async("w", slice=sw.FlatSlice(1, 3))
    assert identical(handle.wait(), numbered(4)[1:3])
    assert handle.done()
    assert handle.wait() is handle.wait()
    assert client.get_async("w", out=out).wait() is out
    assert identical(out, numbered(4))
    assert client.get_batch_async({"w": out}).wait().useful_bytes == 16
    assert identical(client.fetch_async(["w"]).wait().values["w"], numbered(4))
    with pytest.raises(sw.KeyNotFound):
        client.get_async("nothing").wait()


def test_a_pull_waits_in_the_background(share, subscription, out):
    handle = subscription.pull_async(min_version=1)
    assert not handle.done(timeout=0.01)
    share.publish(1)
    assert handle.wait().version == 1
    assert identical(out, numbered(4, start=1))


@pytest.mark.parametrize("end", ["cancel", "close", "close_subscription", "close_client"])
def test_an_ended_pull_writes_nothing_later(client, share, subscription, out, end):
    handle = subscription.pull_async()
    {
        "cancel": handle.cancel,
        "close": handle.close,
        "close_subscription": subscription.close,
        "close_client": client.close,
    }[end]()
    share.publish(1)
    with pytest.raises(sw.Cancelled) as caught:
        handle.wait()
    assert not caught.value.partial
    assert not out.any()


def test_a_timeout_or_dropping_the_handle_cancels(share, subscription):
    with pytest.raises(sw.Timeout):
        subscription.pull_async(min_version=2).wait(timeout=0.01)
    subscription.pull_async(min_version=2)
    share.publish(1)
    # Pulls take turns, so this one would wait behind either of those.
    assert subscription.pull().version == 1


def test_a_handle_keeps_alive_what_it_needs(registry, share, out):
    handle = sw.Client(registry.address).subscribe("model", lambda: {"w": out}).pull_async()
    share.publish(1)
    assert handle.wait().version == 1
    assert identical(out, numbered(4, start=1))


def test_awaiting_leaves_the_loop_free(client, share, subscription):
    async def publish_soon():
        await asyncio.sleep(0.01)
        share.publish(1)

    async def main():
        report, _ = await asyncio.gather(subscription.pull_async(), publish_soon())
        with pytest.raises(sw.KeyNotFound):
            await client.get_async("nothing")
        return report.version, await client.get_async("model/w")

    version, tensor = asyncio.run(main())
    assert version == 1
    assert identical(tensor, numbered(4, start=1))


def test_cancelling_the_task_cancels_the_call(subscription):
    handle = subscription.pull_async()

    async def main():
        await asyncio.wait_for(handle, timeout=0.01)

    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(main())
    assert handle.done()


def test_a_waiting_call_lets_other_threads_run(volume, client):
    with ThreadPoolExecutor(1) as pool:
        requests = client.counters()["registry_requests"]
        waiting = pool.submit(client.wait, "w")
        eventually(lambda: client.counters()["registry_requests"] > requests)
        volume.put("w", numbered(2))
        assert waiting.result().shape == (2,)


def test_threads_share_a_client_and_a_volume(volume, client):
    def round_trip(number):
        tensor = numbered(50, 4, start=number)
        volume.put(f"w{number}", tensor, copy=number % 2 == 0)
        return identical(client.get(f"w{number}"), tensor) and client.delete_key(f"w{number}")

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(round_trip, range(200)))


def test_a_closed_object_says_so(volume, client, share, subscription):
    calls = {
        share: lambda: share.publish(1),
        subscription: subscription.pull,
        volume: lambda: volume.put("w", b""),
        client: client.keys,
    }
    for resource, call in calls.items():
        with resource:
            resource.close()
        with pytest.raises(sw.InvalidArgument, match="closed"):
            call()


def test_an_await_is_woken_after_signals_have_reached_the_event_thread(volume, client):
    volume.put("w", b"bytes")
    (events,) = [each for each in threading.enumerate() if each.name == "shardwire-events"]

    async def get():
        return await asyncio.wait_for(client.get_async("w"), 60)

    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    try:
        for _ in range(20):
            signal.pthread_kill(events.ident, signal.SIGUSR1)
            assert asyncio.run(get()) == b"bytes"
    finally:
        signal.signal(signal.SIGUSR1, before)
