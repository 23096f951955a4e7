"""After `release`, offloading a model frees its memory, and the next call binds again."""

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import shardwire as sw
from tensors import identical

FORMS = {
    "module": lambda model: model,
    "callable": lambda model: lambda: dict(model.named_parameters()),
    "parameters": lambda model: dict(model.named_parameters()),
}


def offload_frees(model):
    """Gives each parameter other memory, as `module.to` does."""
    storages = [StorageWeakRef(each.untyped_storage()) for each in model.parameters()]
    for each in model.parameters():
        each.data = torch.rand_like(each)
    return all(storage.expired() for storage in storages)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", [{}, {"copy": True}, {"delta": True}])
def test_a_trainer_can_be_offloaded(volume, client, form, options):
    trainer, worker = nn.Linear(8, 8), nn.Linear(8, 8)
    weights = volume.share("policy", FORMS[form](trainer), **options)
    policy = client.subscribe("policy", worker)
    runs = set()
    for version in (1, 2, 3):
        weights.publish(version)
        runs.add(policy.pull(min_version=version).run)
        assert identical(worker.weight, trainer.weight)
        weights.release()
        assert weights.version is None
        assert offload_frees(trainer)
    assert len(runs) == 1


@pytest.mark.parametrize("form", [*FORMS, "for_keys"])
@pytest.mark.parametrize("reshare", [False, True])
def test_a_worker_can_be_offloaded(volume, client, form, reshare):
    trainer, worker = nn.Linear(8, 8), nn.Linear(8, 8)
    volume.share("policy", trainer).publish(1)
    given = sw.ForKeys(lambda _: worker.state_dict()) if form == "for_keys" else FORMS[form](worker)
    policy = client.subscribe("policy", given, reshare=reshare)
    for _ in range(2):
        assert policy.pull(newer=True).version == 1
        assert identical(worker.weight, trainer.weight)
        policy.stage()
        waiting = policy.pull_async(newer=True)
        policy.release()
        with pytest.raises(sw.Cancelled):
            waiting.wait()
        assert (policy.version, policy.staged_version) == (None, None)
        assert offload_frees(worker)


def test_a_storage_that_is_still_freed_is_refused_until_it_is_back(volume, client):
    trainer, worker = nn.Linear(8, 8), nn.Linear(8, 8)
    weights = volume.share("policy", trainer.state_dict())
    policy = client.subscribe("policy", worker.state_dict())
    for end, model, call in (
        (weights, trainer, lambda: weights.publish(1)),
        (policy, worker, policy.pull),
    ):
        end.release()
        storage = model.weight.untyped_storage()
        storage.resize_(0)
        with pytest.raises(sw.InvalidArgument, match=r"'weight'.*freed"):
            call()
        storage.resize_(model.weight.nbytes)
        nn.init.uniform_(model.weight)
        call()
    assert identical(worker.weight, trainer.weight)
