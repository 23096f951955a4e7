"""Weights that change or go while they are on offer."""

import numpy as np
import pytest
import torch
from torch import nn

import shardwire as sw
from processes import eventually
from tensors import identical

# Small shares are digested whole, and large ones are sampled, so both are tried.
SIZES = pytest.mark.parametrize("width", [8, 1024], ids=["small", "large"])


def layer(width, seed=0):
    torch.manual_seed(seed)
    return nn.Linear(width, width)


def published(volume, parts, **options):
    share = volume.share("m", parts, **options)
    share.publish(1)
    return share


def step(model, optimizer):
    model(torch.ones(2, model.in_features)).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.SGD(parameters, lr=0.1),
        lambda parameters: torch.optim.AdamW(parameters, fused=True),
        lambda parameters: torch.optim.Adam(parameters, foreach=True),
    ],
)
@pytest.mark.parametrize(
    "given",
    [
        lambda model: model,
        lambda model: model.state_dict(),
        lambda model: {key: value.numpy() for key, value in model.state_dict().items()},
    ],
)
def test_a_step_outside_update_retracts(volume, client, make, given):
    trainer, worker = layer(8), layer(8, seed=1)
    share, policy = published(volume, given(trainer)), client.subscribe("m", worker)
    step(trainer, make(trainer.parameters()))
    assert share.version is None
    with pytest.raises(sw.Timeout):
        policy.pull(timeout=0.1)
    share.publish(2)
    assert policy.pull().version == 2
    assert identical(worker.weight, trainer.weight)


@pytest.mark.parametrize("options", [{"copy": True}, {"dtype": "f64"}], ids=str)
def test_a_step_leaves_copies_on_offer(volume, client, options):
    trainer = layer(8)
    before = trainer.weight.detach().clone()
    share = published(volume, trainer, **options)
    step(trainer, torch.optim.SGD(trainer.parameters(), lr=0.1))
    assert share.version == 1
    assert identical(client.get("m/weight").float(), before)


def test_a_step_of_other_parameters_retracts_nothing(volume):
    frozen, trainer = layer(8).requires_grad_(False), layer(8)
    share = published(volume, frozen)
    step(trainer, torch.optim.SGD([*trainer.parameters(), *frozen.parameters()], lr=0.1))
    assert share.version == 1


CHANGES = {
    "every element": lambda weight: weight.detach().mul_(2),
    "one element": lambda weight: weight.detach()[5, 3].add_(1),
    "through data": lambda weight: weight.data.add_(1),
    "through numpy": lambda weight: np.negative(view := weight.detach().numpy(), out=view),
    "the last rows": lambda weight: weight.data[len(weight) // 2 :].zero_(),
    "the last columns": lambda weight: weight.data[:, len(weight) // 2 :].zero_(),
}


@SIZES
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_other_changes_fail_the_read_before_a_byte_moves(volume, client, width, change):
    trainer, worker = layer(width), layer(width, seed=1)
    share, policy = published(volume, trainer), client.subscribe("m", worker)
    change(trainer.weight)
    with pytest.raises(sw.VerifyFailed, match=r"'weight' was changed.*update\(\)") as caught:
        policy.pull()
    assert not caught.value.partial
    assert identical(worker.weight, layer(width, seed=1).weight)
    share.publish(2)
    policy.pull()
    assert identical(worker.weight, trainer.weight)


def test_a_put_in_place_that_is_freed_fails_the_read(volume, client):
    weight = torch.randn(512, 512)
    volume.put("w", weight, copy=False)
    weight.untyped_storage().resize_(0)
    with pytest.raises(sw.VerifyFailed, match=r"'w' was freed.*copy=False"):
        client.get("w")


@SIZES
def test_ranks_may_hold_views_of_one_tensor(new_volume, client, width):
    whole, out = torch.randn(2 * width, width), torch.zeros(2 * width, width)
    shares = []
    for rank, rows in enumerate(whole.chunk(2)):
        held = sw.layouts.sharded("w", rows, dim=0, rank=rank, world_size=2)
        shares.append(new_volume().share("m", held, rank=rank, world_size=2))
        with shares[rank].update(1):
            rows += 1
    client.subscribe("m", {"w": out}).pull()
    assert identical(out, whole)


@pytest.mark.parametrize(
    "free",
    [
        lambda weight: weight.untyped_storage().resize_(0),
        lambda weight: weight._typed_storage()._resize_(0),
        lambda weight: weight.share_memory_(),
    ],
)
def test_freeing_published_storage_retracts_first(volume, free):
    weight = torch.randn(1000)
    share = published(volume, {"w": weight})
    free(weight)
    assert share.version is None


@SIZES
def test_storage_that_moves_unseen_is_not_read(volume, client, width):
    weight = torch.randn(width, width)
    published(volume, {"w": weight})
    weight.resize_(4 * width, width)
    with pytest.raises(sw.VerifyFailed, match="'w' was freed or moved"):
        client.get("m/w")


@SIZES
def test_an_update_that_changed_nothing_offers_the_last_version_again(volume, client, width):
    trainer, worker = layer(width), layer(width, seed=1)
    share, policy = published(volume, trainer), client.subscribe("m", worker)
    with pytest.raises(ZeroDivisionError), share.update(2):  # noqa: PT012
        waiting = policy.pull_async(timeout=60)
        assert not waiting.done(timeout=0.1)
        raise ZeroDivisionError
    assert (share.version, waiting.wait().version) == (1, 1)
    assert identical(worker.weight, trainer.weight)


@SIZES
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_an_update_that_changed_something_stays_retracted(volume, width, change):
    trainer = layer(width)
    share = published(volume, trainer)
    with pytest.raises(ZeroDivisionError), share.update(2):  # noqa: PT012
        change(trainer.weight)
        raise ZeroDivisionError
    assert share.version is None


@pytest.mark.parametrize("digest", [False, True])
def test_a_large_array_is_provably_unchanged_only_by_its_digest(volume, digest):
    share = published(volume, {"w": np.ones((1024, 1024))}, digest=digest)
    with pytest.raises(ZeroDivisionError), share.update(2):
        raise ZeroDivisionError
    assert share.version == (1 if digest else None)


@SIZES
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_peers_never_get_a_resharing_workers_changes(registry, volume, client, width, change):
    trainer, first, second = layer(width), layer(width, seed=1), layer(width, seed=2)
    published(volume, trainer)
    changed = client.subscribe("m", first, reshare=True)
    changed.pull()
    change(first.weight)
    with sw.Client(registry.address) as other:
        other.subscribe("m", second, reshare=True).pull()
        assert identical(second.weight, trainer.weight)
        changed.pull()
    assert identical(first.weight, trainer.weight)


def test_a_resharing_worker_that_trains_stops_resharing(volume, client):
    worker = layer(8, seed=1)
    published(volume, layer(8))
    policy = client.subscribe("m", worker, reshare=True)
    policy.pull()
    step(worker, torch.optim.SGD(worker.parameters(), lr=0.1))
    assert policy.pull().useful_bytes > 0
    assert identical(worker.weight, layer(8).weight)


def test_a_pull_between_forward_and_backward_fails_the_backward(volume, client):
    worker = layer(8, seed=1)
    published(volume, layer(8))
    loss = worker(torch.ones(2, 8, requires_grad=True)).sum()
    client.subscribe("m", worker).pull()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_pull_under_autocast_reaches_the_next_forward_pass(volume, client):
    trainer, worker, batch = layer(8), layer(8, seed=1), torch.ones(2, 8)
    published(volume, trainer)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        worker(batch)
        client.subscribe("m", worker).pull()
        assert identical(worker(batch), trainer(batch))


@pytest.mark.parametrize("reshare", [False, True])
@pytest.mark.parametrize(
    "move",
    [
        lambda weight: weight.untyped_storage().resize_(0),
        lambda weight: weight.share_memory_(),
        lambda weight: weight.data.resize_(64, 64),
        lambda weight: setattr(weight, "data", weight.data.clone()),
    ],
)
def test_a_pull_never_writes_where_a_destination_lay_when_it_began(volume, client, reshare, move):
    worker = layer(8, seed=1)
    share, policy = published(volume, layer(8)), client.subscribe("m", worker, reshare=reshare)
    policy.pull()
    pulling = policy.pull_async(newer=True)
    eventually(lambda: volume.counters()["leases"] == 1 and not pulling.done(timeout=0.2))
    move(worker.weight)
    share.publish(2)
    with pytest.raises((sw.Cancelled, sw.InvalidArgument)) as caught:
        pulling.wait()
    assert not caught.value.partial
    assert policy.version == 1
