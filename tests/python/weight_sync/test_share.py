"""share and subscribe, in one process."""

import time

import pytest
import torch

import shardwire as sw
from tensors import identical, numbered


def published(volume, parts, version=1, **options):
    share = volume.share("model", parts, **options)
    share.publish(version)
    return share


def rows(key, tensor, start, whole):
    return [sw.Part(key, tensor, sw.Slice((start, *[0] * (len(whole) - 1)), tensor.shape), whole)]


@pytest.mark.parametrize("copy", [False, True])
def test_each_version_reaches_a_subscriber_that_came_first(volume, client, copy):
    source = {"block": {"w": numbered(4, 3)}, "scales": [numbered(2)]}
    out = {"block.w": torch.zeros(4, 3), "scales": (torch.zeros(2),)}
    subscription = client.subscribe("model", out)
    share = volume.share("model", source, copy=copy)
    assert (share.version, subscription.version) == (None, None)
    for version in (1, 2, 5):
        with share.update(version=version):
            source["block"]["w"] += 1
        assert subscription.pull(min_version=version).version == version
        share.wait_pulled(readers=1)
        assert (share.version, subscription.version) == (version, version)
        assert identical(out["block.w"], source["block"]["w"])
    assert identical(out["scales"][0], numbered(2))
    assert client.keys() == ["model/block.w", "model/scales.0"]
    with pytest.raises(sw.Timeout, match="1 of 2"):
        share.wait_pulled(readers=2, timeout=0.3)


def test_a_snapshot_stays_readable_while_the_trainer_goes_on(volume, client):
    weights, out = torch.ones(3), torch.zeros(3)
    share = published(volume, {"w": weights}, copy=True)
    subscription = client.subscribe("model", {"w": out})
    with share.update(2):
        weights += 1
        assert (subscription.pull().version, out.tolist()) == (1, [1, 1, 1])
    assert (subscription.pull(version=2).version, out.tolist()) == (2, [2, 2, 2])


def test_an_update_that_raises_midway_stays_retracted(volume, client):
    weights = numbered(3)
    share = published(volume, {"w": weights})
    with pytest.raises(ZeroDivisionError), share.update(2):
        weights[0] = weights.add_(1).numel() / 0
    assert share.version is None
    with pytest.raises(sw.Timeout):
        client.subscribe("model", {"w": torch.zeros(3)}).pull(timeout=0.1)


def test_an_update_with_an_old_version_does_nothing(volume):
    share = published(volume, {"w": numbered(3)}, version=7)
    with pytest.raises(sw.InvalidArgument, match="must rise"), share.update(7):
        pytest.fail("the body ran")
    assert share.version == 7


@pytest.mark.parametrize("options", [{}, {"copy": True}, {"dtype": "bf16"}], ids=str)
def test_later_versions_cost_a_few_messages_however_many_tensors(registry, new_volume, options):
    def cost_of_three_versions(count):
        volume, client = new_volume(), sw.Client(registry.address)
        source = {f"w{i}": numbered(4) for i in range(count)}
        dtype = torch.bfloat16 if "dtype" in options else torch.float32
        out = {key: torch.zeros(4, dtype=dtype) for key in source}
        share = volume.share(f"model{count}", source, **options)
        subscription = client.subscribe(f"model{count}", out)
        counted = []
        for version in range(1, 6):
            share.publish(version)
            subscription.pull()
            counted.append((volume.counters(), client.counters()))
        assert counted[-1][1]["plans_built"] == 1
        return {
            name: sum(end[name] for end in counted[-1]) - sum(end[name] for end in counted[1])
            for name in ("registry_requests", "control_messages", "regions_registered")
        }

    for count in (2, 500):
        cost = cost_of_three_versions(count)
        assert cost["regions_registered"] == 0
        assert cost["registry_requests"] + cost["control_messages"] <= 3 * 10


def test_pipeline_stages_hold_their_own_keys(new_volume, client):
    stages = [{"first": numbered(2)}, {"last": numbered(3)}]
    shares = [
        published(new_volume(), stage, rank=rank, world_size=2) for rank, stage in enumerate(stages)
    ]
    out = {"first": torch.zeros(2), "last": torch.zeros(3)}
    subscription = client.subscribe("model", out)
    report = subscription.pull()
    assert identical(out["first"], numbered(2))
    assert identical(out["last"], numbered(3))
    assert [share.version for share in shares] == [1, 1]

    title, header, *lines, slowest = subscription.explain().splitlines()
    assert slowest.startswith(f"slowest source: {report.slowest_source}, at ")
    assert title == "'model' version 1"
    assert header.split() == ["source", "transport", "method", "useful", "wire", "operations"]
    assert [line.split()[0] for line in lines] == [*(s.source for s in report.sources), "total"]
    assert lines[-1].split()[1:5] == ["local", report.method, "20", "B"]
    assert report.explain() in subscription.explain()


def test_keys_with_no_source_are_listed(volume, client):
    out = {"w": torch.zeros(3), "wieght": torch.zeros(3), "bais": torch.zeros(1)}
    with published(volume, {"w": numbered(3, start=1)}):
        with pytest.raises(sw.KeyNotFound, match="wieght, bais") as caught:
            client.subscribe("model", out).pull()
        assert not caught.value.partial
        assert not out["w"].any()

        report = client.subscribe("model", out, strict=False).pull()
    assert report.missing_keys == ("wieght", "bais")
    assert identical(out["w"], numbered(3, start=1))
    assert not out["wieght"].any()


def test_a_gap_is_named_and_nothing_is_written(volume, client):
    out = torch.zeros(8, 2)
    with (
        published(volume, rows("w", torch.ones(6, 2), 0, (8, 2))),
        pytest.raises(sw.Incomplete, match="6:8") as caught,
    ):
        client.subscribe("model", {"w": out}).pull()
    assert not caught.value.partial
    assert not out.any()


def test_bits_are_never_reinterpreted(volume, client):
    out = torch.zeros(2, dtype=torch.float16)
    with (
        published(volume, {"w": torch.ones(2, dtype=torch.bfloat16)}),
        pytest.raises(sw.InvalidArgument, match=r"bfloat16.* float16"),
    ):
        client.subscribe("model", {"w": out}).pull()
    assert not out.any()


@pytest.mark.parametrize("runs", [(None, None), ("first", "second")])
def test_a_restarted_job_never_combines_with_the_old(new_volume, client, runs):
    def start(rank, step, run):
        parts = rows("w", torch.full((1,), float(step)), rank, (2,))
        return published(new_volume(), parts, step, rank=rank, world_size=2, run=run)

    out = torch.zeros(2)
    subscription = client.subscribe("model", {"w": out})
    old = [start(rank, 95, runs[0]) for rank in range(2)]
    assert (subscription.pull().version, out.tolist()) == (95, [95, 95])
    old[0].close()
    new = [start(0, 90, runs[1])]
    with pytest.raises(sw.Timeout):
        subscription.pull(timeout=0.2)
    new.append(start(1, 90, runs[1]))
    assert (subscription.pull().version, out.tolist()) == (90, [90, 90])
    assert old[1].version == 95


@pytest.mark.parametrize("kind", [torch.nn.Parameter, torch.Tensor.clone])
def test_a_dict_binds_a_tensors_storage_and_follows_a_parameter(volume, client, kind):
    source, out = kind(torch.ones(3)), kind(torch.zeros(3))
    first_storage = out.data
    share = volume.share("model", {"w": source})
    subscription = client.subscribe("model", {"w": out})
    source.data, out.data = torch.full((3,), 9.0), torch.zeros(3)
    share.publish(1)
    subscription.pull()
    expected = ([0] * 3, [9] * 3) if kind is torch.nn.Parameter else ([1] * 3, [0] * 3)
    assert (first_storage.tolist(), out.tolist()) == expected


def test_storage_that_was_freed_is_not_touched_until_it_is_back(volume, client):
    source, out = torch.ones(1000), torch.zeros(1000)
    share = published(volume, {"w": source})
    subscription = client.subscribe("model", {"w": out})
    subscription.pull()
    share.retract()
    for tensor in (source, out):
        tensor.untyped_storage().resize_(0)
    with pytest.raises(sw.InvalidArgument, match=r"'w'.*freed"):
        share.publish(2)
    with pytest.raises(sw.InvalidArgument, match=r"'w'.*freed"):
        subscription.pull()

    for tensor in (source, out):
        tensor.untyped_storage().resize_(8000)
    source.fill_(2)
    share.publish(2)
    subscription.pull()
    assert identical(out, source)


def test_an_update_with_no_with_warns(volume):
    share = published(volume, {"w": numbered(3)})
    with pytest.warns(RuntimeWarning, match="outside a `with`") as caught:
        share.update(version=2)
    assert (share.version, caught[0].filename) == (1, __file__)


def test_waiting_for_a_version_is_not_planning(volume, client):
    share = published(volume, {"w": numbered(3)})
    subscription = client.subscribe("model", {"w": torch.zeros(3)})
    assert subscription.pull().wait_seconds == 0
    # On a busy machine, a version may be out before the pull has asked for it.
    for version in range(2, 20):
        start = time.monotonic()
        pulling = subscription.pull_async(min_version=version)
        assert not pulling.done(timeout=0.5)
        share.publish(version)
        report = pulling.wait()
        if report.wait_seconds > 0:
            break
    phases = (report.wait_seconds, report.plan_seconds, report.transfer_seconds)
    assert min(phases) > 0
    assert sum(phases) <= time.monotonic() - start
