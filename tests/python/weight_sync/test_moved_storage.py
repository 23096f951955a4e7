"""Every change to a module is noticed, and a module that stays put is not asked for its state."""

import gc
import types
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrize

import shardwire as sw
from tensors import identical


def network():
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
    model = nn.ModuleDict({"layers": layers, "last": nn.Linear(4, 4, bias=False)})
    model.register_buffer("scale", torch.rand(4))
    model.register_buffer("cache", torch.rand(4), persistent=False)
    model.register_buffer("phase", torch.rand(4, dtype=torch.complex64))
    model.many_dims = nn.Parameter(torch.rand((2,) * 7))
    model.window = nn.Parameter(torch.rand(8)[:4])
    return model


def fresh(model):
    return {key: torch.rand_like(tensor) for key, tensor in model.state_dict().items()}


def with_data(name, change):
    def apply(model):
        parameter = model.get_parameter(name)
        parameter.data = change(parameter.data)

    return apply


def rename(model, state, prefix, metadata):
    state["renamed"] = state.pop("window")


def override_on_the_instance(model):
    def save(self, state, prefix, keep_vars):
        state[prefix + "turned"] = self.weight.detach().T

    model.last._save_to_state_dict = types.MethodType(save, model.last)


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return self.weight.detach()


def grow_storage(model):
    model.last.weight.untyped_storage().resize_(1 << 20)


CHANGES = {
    "new parameter": lambda m: setattr(m.last, "weight", nn.Parameter(torch.rand(4, 4))),
    "new data": with_data("last.weight", torch.rand_like),
    "other strides": with_data("last.weight", torch.t),
    "other shape": with_data("last.weight", lambda data: data[:2]),
    "other offset": with_data("window", lambda data: data.as_strided((4,), (1,), 4)),
    "other dtype": with_data("last.weight", lambda data: data.view(torch.complex64)),
    "dtype of one size": lambda m: setattr(m.scale, "data", m.scale.view(torch.int32)),
    "strides of many dims": with_data("many_dims", lambda data: data.transpose(5, 6)),
    "to": lambda m: m.last.to(torch.float64),
    "to_empty": lambda m: m.to_empty(device="cpu"),
    "assign": lambda m: m.load_state_dict(fresh(m), assign=True),
    "swap": lambda m: torch.utils.swap_tensors(m.last.weight, nn.Parameter(torch.rand(4, 4))),
    "set_": lambda m: m.scale.set_(torch.rand(4)),
    "resized storage": grow_storage,
    "shared memory": lambda m: m.share_memory(),
    "added layer": lambda m: m.layers.append(nn.Linear(4, 4)),
    "removed layer": lambda m: m.layers.__delitem__(0),
    "exchanged layers": lambda m: m.layers._modules.update({"0": m.layers[1], "1": m.layers[0]}),
    "renamed layer": lambda m: m.add_module("head", m.pop("last")),
    "nested layer": lambda m: m.layers.add_module("last", m.pop("last")),
    "bias for None": lambda m: setattr(m.last, "bias", nn.Parameter(torch.rand(4))),
    "None for bias": lambda m: setattr(m.layers[0], "bias", None),
    "added buffer": lambda m: m.last.register_buffer("mask", torch.rand(2)),
    "new buffer": lambda m: setattr(m, "scale", torch.rand(4)),
    "removed buffer": lambda m: delattr(m, "scale"),
    "made persistent": lambda m: m.register_buffer("cache", m.cache),
    "made non-persistent": lambda m: m.register_buffer("scale", m.scale, persistent=False),
    "parametrized": lambda m: parametrize.register_parametrization(m.last, "weight", nn.Tanh()),
    "added hook": lambda m: m.register_state_dict_post_hook(rename),
    "overridden": override_on_the_instance,
    "other class": lambda m: setattr(m.last, "__class__", WithExtraState),
}


def randomise(model):
    for tensor in model.state_dict().values():
        tensor.copy_(torch.randint(1 << 20, tensor.shape))


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed_on_both_sides(volume, client, change, hooked):
    trainer, worker = network(), network()
    for model in (trainer, worker) if hooked else ():
        model.layers.register_state_dict_pre_hook(lambda *arguments: None)
    share, subscription = volume.share("m", trainer), client.subscribe("m", worker)
    share.publish(1)
    subscription.pull()
    with share.update(2):
        CHANGES[change](trainer)
        randomise(trainer)
    CHANGES[change](worker)
    subscription.pull()

    wanted, pulled = trainer.state_dict(), worker.state_dict()
    assert client.keys() == sorted(f"m/{key}" for key in wanted)
    assert [key for key in wanted if not identical(client.get(f"m/{key}"), wanted[key])] == []
    assert [key for key in wanted if not identical(pulled[key], wanted[key])] == []


def test_a_parameter_in_a_dict_is_followed_to_another_view_of_its_memory(volume, client):
    weight = nn.Parameter(torch.rand(3, 3))
    with volume.share("m", {"w": weight}).update(1):
        weight.data = weight.data.T
    assert identical(client.get("m/w"), weight)


@pytest.mark.parametrize(
    ("view", "message"), [(torch.conj, "resolve_conj"), (torch.Tensor.to_sparse, "dense")]
)
def test_a_tensor_that_can_no_longer_be_moved_is_refused(volume, view, message):
    model = network()
    share = volume.share("m", model)
    share.publish(1)
    model.phase = view(model.phase)
    with pytest.raises(sw.Unsupported, match=message):
        share.publish(2)


def state_dict_calls(share, subscription, between):
    """Of both sides in two more syncs, after a first."""
    share.publish(1)
    subscription.pull()
    original = nn.Module.state_dict
    with mock.patch.object(nn.Module, "state_dict", autospec=True, side_effect=original) as spy:
        for version in (2, 3):
            between()
            share.publish(version)
            assert subscription.pull(version=version).version == version
    return spy.call_count


class Annotated(nn.Parameter):
    pass


def with_annotated_parameter(model):
    model.window = Annotated(model.window.data)
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: lambda: model,
        lambda model: torch.compile(model, backend="eager"),
        checkpoint_wrapper,
        with_annotated_parameter,
    ],
)
def test_a_module_that_stays_put_is_not_asked(volume, client, wrap):
    trainer, worker = network(), network()

    def use():
        trainer.train(not trainer.training)
        trainer.cache = torch.rand(4)

    share, subscription = volume.share("m", wrap(trainer)), client.subscribe("m", wrap(worker))
    assert state_dict_calls(share, subscription, use) == 0
    assert identical(worker.last.weight, trainer.last.weight)


def sync_fsdp(address):
    mesh = dist.init_device_mesh("cpu", (4,))
    trainer, worker = (fully_shard(nn.Linear(4, 6), mesh=mesh) for _ in range(2))

    def gather():
        with torch.no_grad():
            trainer(torch.ones(4)), worker(torch.ones(4))

    with sw.Volume(address) as volume, sw.Client(address) as client:
        share = volume.share("m", trainer, rank=dist.get_rank(), world_size=4)
        calls = state_dict_calls(share, client.subscribe("m", worker), gather)
        same = identical(worker.weight.to_local(), trainer.weight.to_local())
        dist.barrier()
    return calls, same


def test_nor_is_one_that_fsdp_has_gathered_meanwhile(ranks, registry):
    assert ranks.run(sync_fsdp, registry.address) == [(0, True)] * 4


def test_a_hook_runs_once_in_each_publish_and_may_give_other_tensors(volume, client):
    model, choices = nn.Linear(2, 2), []
    model.average = torch.rand(2, 2)

    def choose(module, state, prefix, metadata):
        if choices.pop():
            state["weight"] = module.average

    model.register_state_dict_post_hook(choose)
    choices += [True, False, False]
    share = volume.share("m", model)
    share.publish(1)
    assert identical(client.get("m/weight"), model.weight)
    with pytest.warns(UserWarning, match="copies"):
        share.publish(2)
    assert identical(client.get("m/weight"), model.average)
    assert choices == []


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_is_followed(volume, client):
    model = torch.jit.script(nn.Linear(2, 2))
    share = volume.share("m", model)
    with share.update(1):
        model.weight = torch.rand(2, 2)
    assert identical(client.get("m/weight"), model.weight)


def test_a_module_that_contains_itself_fails_as_its_state_dict_does(volume):
    model = nn.Linear(2, 2)
    model.left = model.right = model
    with pytest.raises(RecursionError):
        volume.share("m", model)


def test_nothing_keeps_what_a_module_has_dropped(volume, client):
    model = network()
    share, subscription = volume.share("m", model), client.subscribe("m", network())
    share.publish(1)
    subscription.pull()
    dropped = [weakref.ref(model.cache), weakref.ref(model.last)]
    del model.cache, model["last"]
    gc.collect()
    assert [reference() for reference in dropped] == [None, None]
