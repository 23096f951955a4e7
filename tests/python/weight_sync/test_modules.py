"""Modules and callables, which are looked at again on each publish and pull."""

import gc
import warnings
import weakref

import pytest
import torch
from torch import nn

import shardwire as sw
from tensors import identical, numbered


def small_model():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))


def same_state(left, right):
    wanted = right.state_dict()
    return all(identical(tensor, wanted[key]) for key, tensor in left.state_dict().items())


class Fused(nn.Module):
    """Its state dict has the halves of one parameter, as views or as copies."""

    def __init__(self, split):
        super().__init__()
        self.qk = nn.Parameter(torch.randn(4, 2))

        def unfuse(module, state, prefix, metadata):
            state["q"], state["k"] = map(split, state.pop("qk").chunk(2))

        self.register_state_dict_post_hook(unfuse)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: model.state_dict])
def test_new_storage_is_served_and_filled(volume, client, wrap):
    trainer, worker = small_model(), small_model()
    share, subscription = volume.share("m", wrap(trainer)), client.subscribe("m", wrap(worker))
    for version in (1, 2, 3):
        with share.update(version):
            trainer[0].weight.data = torch.randn(4, 3)
        worker[0].weight.data = torch.zeros(4, 3)
        worker[0].bias = nn.Parameter(torch.zeros(4))
        subscription.pull()
        assert same_state(worker, trainer)


def test_a_module_that_stays_put_is_planned_once(volume, client):
    trainer, worker = small_model(), small_model()
    share, subscription = volume.share("m", trainer), client.subscribe("m", worker)
    for version in (1, 2, 3):
        trainer(torch.randn(5, 3))
        share.publish(version)
        subscription.pull()
    assert same_state(worker, trainer)
    assert client.counters()["plans_built"] == 1


@pytest.mark.parametrize(
    "wrap", [lambda model: model, lambda model: dict(model.named_parameters())]
)
def test_a_worker_may_be_made_in_inference_mode(volume, client, wrap):
    with torch.inference_mode():
        worker = nn.Linear(3, 4)
    trainer = nn.Linear(3, 4)
    with volume.share("m", trainer) as share:
        share.publish(1)
        client.subscribe("m", wrap(worker)).pull()
    assert same_state(worker, trainer)


def test_buffers_are_those_of_the_publish(volume, client):
    trainer = small_model()
    share = volume.share("m", trainer)
    share.publish(1)
    trainer(torch.randn(5, 3))
    assert trainer[1].num_batches_tracked == 1
    assert client.get("m/1.num_batches_tracked") == 0
    assert not client.get("m/1.running_mean").any()


def test_tied_weights_are_one_destination(volume, client):
    def tied_model():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
        model[1].weight = model[0].weight
        return model

    trainer, worker = tied_model(), tied_model()
    share, subscription = volume.share("m", trainer), client.subscribe("m", worker)
    share.publish(1)
    assert subscription.pull().wire_bytes == 5 * 3 * 4
    assert same_state(worker, trainer)

    with share.update(2):
        trainer[1].weight = nn.Parameter(torch.randn(5, 3))
    with pytest.raises(sw.InvalidArgument, match="differ at the source"):
        subscription.pull()


def test_copies_from_a_state_dict_hook_are_warned_of_once(volume, client):
    with pytest.warns(UserWarning, match="q, k.*will not follow") as caught:
        share = volume.share("m", Fused(torch.clone))
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        share.publish(1)
    assert client.keys() == ["m/k", "m/q"]


@pytest.mark.filterwarnings("ignore:state_dict")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: model.state_dict,
        lambda model: lambda: model.state_dict(),
        lambda model: sw.layouts.tensor_parallel(model, {}, rank=0, world_size=1),
    ],
)
def test_copies_are_no_destination(client, wrap):
    with pytest.raises(sw.InvalidArgument, match=r"'q'.*it is a copy.*views"):
        client.subscribe("m", wrap(Fused(torch.clone)))


@pytest.mark.filterwarnings("ignore:state_dict")
def test_copies_that_would_never_change_are_no_source(volume):
    parts = sw.layouts.tensor_parallel(Fused(torch.clone), {}, rank=0, world_size=1)
    with pytest.raises(sw.InvalidArgument, match=r"'q'.*would never change"):
        volume.share("m", parts)


def test_a_whole_layout_warns_of_copies_too():
    with pytest.warns(UserWarning, match="q, k.*will not follow") as caught:
        sw.layouts.tensor_parallel(Fused(torch.clone), {}, rank=0, world_size=1)
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_views_from_a_state_dict_hook_follow_the_module(volume, client):
    trainer, worker = Fused(lambda half: half), Fused(lambda half: half)
    with volume.share("m", trainer) as share:
        share.publish(1)
        client.subscribe("m", worker).pull()
    assert identical(worker.qk, trainer.qk)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: sw.layouts.tensor_parallel(model, {}, rank=0, world_size=1),
    ],
)
def test_extra_state_is_left_out(volume, client, wrap):
    class Annotated(nn.Linear):
        def get_extra_state(self):
            return {"recipe": "delayed"}

    with volume.share("m", wrap(Annotated(2, 2))) as share:
        share.publish(1)
        assert client.keys() == ["m/bias", "m/weight"]


def test_what_a_callable_raises_comes_out_of_the_call(volume, client):
    state = {"parts": {"w": numbered(2)}}
    share = volume.share("m", lambda: state["parts"])
    subscription = client.subscribe("m", lambda: state["parts"])
    state.clear()
    for call in (lambda: share.publish(1), subscription.pull, subscription.pull_async().wait):
        with pytest.raises(KeyError, match="parts") as caught:
            call()
        assert type(caught.value) is KeyError


def test_a_lazy_module_is_refused(volume):
    with pytest.raises(sw.InvalidArgument, match=r"'weight'.*forward pass"):
        volume.share("m", nn.LazyLinear(2))


def test_a_module_that_holds_its_own_share_and_volume_is_collected(registry, client):
    model = small_model()
    model.share = sw.Volume(registry.address).share("m", model)
    model.share.publish(1)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    assert client.keys() == []


def test_a_callable_may_wrap_memory_that_it_keeps(volume, client):
    array = torch.zeros(3).numpy()
    volume.share("m", {"w": numbered(3)}).publish(1)
    client.subscribe("m", lambda: {"w": torch.from_numpy(array)}).pull()
    assert array.tolist() == [0, 1, 2]
