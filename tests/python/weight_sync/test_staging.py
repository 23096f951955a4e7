"""Destinations that are chosen from the published keys, cast, split or given to a loader."""

import threading
import time

import pytest
import torch

import shardwire as sw


def numbered(count, size=1024):
    return {str(i): torch.full((size,), float(i)) for i in range(count)}


def test_destinations_follow_the_keys_of_each_run(client, new_volume):
    seen, held = [], {}

    def choose(keys):
        seen.append(dict(keys))
        held.clear()
        held.update({key: torch.zeros(each.shape) for key, each in keys.items()})
        return held

    policy = client.subscribe("policy", sw.ForKeys(choose))
    for count in (2, 2, 3):
        with new_volume().share("policy", numbered(count, 4)) as share:
            share.publish(1)
            policy.pull()
        torch.testing.assert_close(held, numbered(count, 4))
    assert [len(keys) for keys in seen] == [2, 3]
    assert seen[0]["1"] == sw.TensorType("float32", (4,))


def test_what_choose_raises_comes_out_of_the_pull_and_it_is_asked_again(client, volume):
    got, answers = torch.zeros(4), iter([None])
    volume.share("policy", {"w": torch.ones(4)}).publish(1)
    policy = client.subscribe("policy", sw.ForKeys(lambda keys: next(answers, {"w": got}) or 1 / 0))
    with pytest.raises(ZeroDivisionError):
        policy.pull()
    policy.pull()
    assert got.sum() == 4


def test_half_of_a_run_is_not_taken_for_the_model(client, new_volume):
    stages = [
        new_volume().share("policy", {str(rank): torch.ones(4)}, rank=rank, world_size=2)
        for rank in range(2)
    ]
    for stage in stages:
        stage.publish(1)
    client.get("policy/0")
    stages[1].close()
    policy = client.subscribe("policy", sw.ForKeys(lambda keys: pytest.fail(f"chose for {keys}")))
    with pytest.raises(sw.Timeout, match="rank"):
        policy.pull(timeout=0.3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_cast_into_a_view_with_split_dims_gives_what_copy_gives(client, volume, dtype):
    source = torch.randn(96, 40)
    volume.share("policy", {"w": source}).publish(1)
    got, expected = torch.zeros(2, 32, 40, dtype=dtype).unbind(), torch.zeros(32, 40, dtype=dtype)
    interleaved = [each.view(16, 2, 40).transpose(0, 1) for each in (got[0], expected)]
    interleaved[1].copy_(source[64:].view(2, 16, 40))
    part = sw.Part("w", interleaved[0], sw.Slice((64, 0), (32, 40)))
    report = client.subscribe("policy", part, cast=True, staging_bytes=2048).pull()
    assert torch.equal(got[0], expected)
    assert not got[1].any()
    assert report.staged_bytes == report.useful_bytes == 32 * 40 * 4


def test_load_runs_on_the_callers_thread_while_the_next_group_arrives(client, volume):
    volume.share("policy", numbered(4)).publish(1)
    direct, loaded = torch.zeros(1024), {}

    def load(group):
        assert threading.current_thread() is threading.main_thread()
        deadline = time.monotonic() + 60
        while not direct.all():
            assert time.monotonic() < deadline
            time.sleep(0.001)
        loaded.update({key: tensor.clone() for key, tensor in group})

    parts = [sw.Staged("0"), sw.Staged("1"), sw.Part("2", direct), sw.Staged("3")]
    client.subscribe("policy", parts, load=load, staging_bytes=8192).pull()
    torch.testing.assert_close(loaded | {"2": direct}, numbered(4))


def test_a_staged_slice_is_only_that(client, volume):
    volume.share("policy", {"w": torch.arange(12).view(3, 4)}).publish(1)
    loaded = []
    part = sw.Staged("w", sw.Slice((1, 2), (2, 2)))
    client.subscribe("policy", part, load=lambda group: loaded.append(group[0][1].tolist())).pull()
    assert loaded == [[[6, 7], [10, 11]]]


def test_before_write_may_refuse_a_version_for_its_unread_keys(client, volume):
    volume.share("policy", numbered(3)).publish(1)
    got = torch.zeros(1024)

    def refuse(unread):
        raise LookupError(unread)

    with pytest.raises(LookupError, match="'0', '2'"):
        client.subscribe("policy", {"1": got}, before_write=refuse).pull()
    assert not got.any()


def test_staged_is_only_for_a_subscription_with_a_loader(client, volume):
    for call, words in [
        (lambda: client.subscribe("policy", sw.Staged("w")), "needs a load function"),
        (lambda: client.subscribe("policy", sw.Staged("w"), load=3), "must be a function"),
        (lambda: client.subscribe("policy", {}, staging_bytes=0), "1024 or more"),
        (lambda: client.get_batch(sw.Staged("w")), "only a subscription"),
        (lambda: volume.share("policy", sw.Staged("w")).publish(1), "only a subscription"),
        (lambda: volume.put_batch(sw.Staged("w")), "only a subscription"),
        (lambda: sw.ForKeys({}), "takes a function"),
    ]:
        with pytest.raises(sw.InvalidArgument, match=words):
            call()
