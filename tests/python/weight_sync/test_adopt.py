"""Models that `Volume.adopt` has moved into volume memory."""

import copy
import gc
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardwire as sw
from tensors import identical

MIB = 1 << 20
TOKENS = torch.tensor([[1, 2, 3]])


def volume_mappings(permissions):
    """The range and the resident bytes of each, with "rw-s" for the owner and "r--s" a reader."""
    pattern = rf"(?m)^(\w+)-(\w+) {permissions} .*memfd:shardwire.*\n(?:.*\n)*?Rss: *(\d+) kB"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text())
    return [(range(int(start, 16), int(stop, 16)), int(kib) << 10) for start, stop, kib in found]


def outside_volume_memory(model):
    mappings = volume_mappings("rw-s")
    local = {key: getattr(t, "_local_tensor", t) for key, t in model.state_dict().items()}
    return [
        key
        for key, tensor in local.items()
        if tensor.numel() > 0 and not any(tensor.data_ptr() in each for each, _ in mappings)
    ]


def same_state(left, right):
    wanted = right.state_dict()
    return all(identical(tensor, wanted[key]) for key, tensor in left.state_dict().items())


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 7), nn.BatchNorm1d(7), nn.Linear(7, 5))


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(12.0).reshape(4, 3)).square().sum().backward()
    optimizer.step()


def wide_network():
    return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(4)))


def pull_wide_network(address):
    model = wide_network()
    with sw.Client(address, transports="local") as client:
        subscription = client.subscribe("m", model)
        subscription.pull()
        mapped = sum(resident for _, resident in volume_mappings("r--s"))
        return mapped, [layer.weight.detach().numpy()[::64] for layer in model]


@pytest.mark.parametrize("adopted", [False, True])
def test_another_process_reads_it_from_mapped_memory(registry, volume, new_process, adopted):
    model = volume.adopt(wide_network()) if adopted else wide_network()
    volume.share("m", model).publish(1)
    mapped, rows = new_process().call(pull_wide_network, registry.address)
    assert np.array_equal(rows, [layer.weight.detach().numpy()[::64] for layer in model])
    assert (mapped >= 16 * MIB) == adopted


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_training_goes_on_as_before(volume, client, options):
    model, reference, worker = network(), network(), network()
    optimizers = [torch.optim.AdamW(each.parameters(), **options) for each in (model, reference)]
    step(model, optimizers[0])
    step(reference, optimizers[1])
    assert volume.adopt(model) is model
    share, subscription = volume.share("m", model), client.subscribe("m", worker)
    for version in (1, 2):
        with share.update(version):
            step(model, optimizers[0])
        step(reference, optimizers[1])
        subscription.pull()
        assert same_state(worker, reference)
    assert outside_volume_memory(model) == []
    assert client.counters()["plans_built"] == 1


def test_views_and_forms_are_kept(volume):
    flat, array = torch.arange(12.0), np.arange(40.0, dtype=np.float32)
    model = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last).bfloat16()
    model.first, model.second = nn.Parameter(flat[:4]), nn.Parameter(flat[4:].view(2, 4).T)
    model.register_buffer("left", torch.from_numpy(array[1:30]))
    model.register_buffer("right", torch.from_numpy(array[20:]))
    model.register_buffer("nothing", torch.empty(0, 3))
    model.register_buffer("cache", torch.ones(3), persistent=False)
    before, cache = copy.deepcopy(model), model.cache.data_ptr()
    volume.adopt(model)
    assert outside_volume_memory(model) == []
    assert same_state(model, before)
    assert (model.weight.stride(), model.second.stride()) == ((8, 1, 4, 2), (1, 4))
    assert model.cache.data_ptr() == cache

    flat.zero_()  # As an optimizer of flattened parameters does.
    model.left.fill_(-1)
    assert not model.second.any()
    assert model.right.tolist() == [-1] * 10 + list(range(30, 40))


def test_the_model_outlives_the_volume(registry):
    with sw.Volume(registry.address) as volume:
        model, reference = volume.adopt(network()), network()
        volume.share("m", model).publish(1)
    with pytest.raises(sw.InvalidArgument, match="closed"):
        volume.adopt(reference)
    del volume
    gc.collect()
    for each in (model, reference):
        step(each, torch.optim.SGD(each.parameters(), lr=0.1))
    saved = io.BytesIO()
    torch.save(model, saved)
    saved.seek(0)
    assert same_state(torch.load(saved, weights_only=False), reference)
    assert same_state(copy.deepcopy(model), reference)


def test_the_memory_goes_with_the_model(volume):
    before = len(volume_mappings("rw-s"))
    model = volume.adopt(volume.adopt(wide_network()))
    assert len(volume_mappings("rw-s")) >= before + 4
    del model
    assert sum(len(each) >= 4 * MIB for each, _ in volume_mappings("rw-s")) == 0


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: model.state_dict()])
def test_a_model_in_use_may_be_adopted(volume, client, wrap):
    trainer, worker = network(), network()
    share, subscription = volume.share("m", wrap(trainer)), client.subscribe("m", wrap(worker))
    share.publish(1)
    subscription.pull()
    waiting = subscription.pull_async(newer=True)
    volume.adopt(trainer)
    volume.adopt(worker)
    assert share.version is None
    with pytest.raises(sw.Cancelled):
        waiting.wait()
    with share.update(2):
        step(trainer, torch.optim.SGD(trainer.parameters(), lr=0.1))
    subscription.pull()
    assert same_state(worker, trainer)


def test_what_cannot_be_adopted_is_refused(volume):
    with pytest.raises(sw.InvalidArgument, match=r"nn\.Module, not a Tensor.*Volume\.empty"):
        volume.adopt(torch.ones(2))
    with pytest.raises(sw.InvalidArgument, match=r"'1\.weight'.*forward pass"):
        volume.adopt(nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(2)))
    model = nn.Linear(2, 2, device="meta")
    with pytest.raises(sw.InvalidArgument, match="tpu"):
        volume.adopt(model, device="tpu")
    assert model.weight.is_meta


def adopt_llama(address, folder):
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=True)
    reference = AutoModelForCausalLM.from_config(config)
    reference.save_pretrained(folder)
    with sw.Volume(address) as volume, sw.Client(address) as client:
        loaded = volume.adopt(AutoModelForCausalLM.from_pretrained(folder))
        random = volume.adopt(AutoModelForCausalLM.from_config(config))
        with torch.device("meta"):
            empty = volume.adopt(AutoModelForCausalLM.from_config(config))
        empty.init_weights()  # For `inv_freq`, which no pull restores.
        volume.share("m", loaded).publish(1)
        for worker in (random, empty):
            client.subscribe("m", worker).pull()
    for model in (loaded, random, empty):
        assert outside_volume_memory(model) == []
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert identical(model(TOKENS).logits, reference(TOKENS).logits)


def test_transformers_models(registry, new_process, tmp_path):
    new_process().call(adopt_llama, registry.address, str(tmp_path))


def test_what_is_tied_on_the_meta_device_stays_tied(volume):
    model = nn.Sequential(*(nn.Linear(3, 3, device="meta") for _ in range(3)), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model[2].weight = nn.Parameter(model[0].weight.T, requires_grad=False)
    model[0].weight.loader = "custom"
    real = model[3].weight.clone()
    volume.adopt(model)
    assert outside_volume_memory(model) == []
    nn.init.normal_(model[0].weight)
    assert model[1].weight is model[0].weight
    assert identical(model[2].weight, model[0].weight.T)
    assert (model[0].weight.loader, model[2].weight.requires_grad) == ("custom", False)
    assert identical(model[3].weight, real)


def train_with_fsdp(address, when):
    mesh = dist.init_device_mesh("cpu", (4,))
    reference = fully_shard(network(), mesh=mesh)
    with torch.device("meta" if when == "meta" else "cpu"):
        model = fully_shard(network(), mesh=mesh)
    if when == "gathered":
        model.unshard()
    with sw.Volume(address) as volume, sw.Client(address) as client:
        volume.adopt(model)
        model.load_state_dict(reference.state_dict())
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference)]
        share = volume.share("m", model, rank=dist.get_rank(), world_size=4)
        for version in (1, 2):
            with share.update(version):
                step(model, optimizers[0])
            step(reference, optimizers[1])
        worker = network()
        client.subscribe("m", worker).pull(version=2)
        wrong = [
            name
            for name, parameter in reference.named_parameters()
            if not identical(worker.get_parameter(name), parameter.full_tensor())
        ]
        dist.barrier()
    return wrong, outside_volume_memory(model)


@pytest.mark.parametrize("when", ["sharded", "gathered", "meta"])
def test_fsdp_gathers_what_the_optimizer_wrote(ranks, registry, when):
    assert ranks.run(train_with_fsdp, registry.address, when) == [([], [])] * 4


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def growth_of_the_peak(address, size, device):
    """Over the resident memory of the model alone, which has 128 MiB."""
    with sw.Volume(address) as volume:
        volume.adopt(nn.Linear(2, 2, device=device))
        before = resident("VmRSS") - resident("RssFile")
        count = 128 * MIB // size
        model = nn.ParameterList(torch.ones(size // 4, device=device) for _ in range(count))
        Path("/proc/self/clear_refs").write_text("5")
        volume.adopt(model)
        return resident("VmHWM") - resident("RssFile") - before - 128 * MIB


@pytest.mark.parametrize(
    ("size", "device"), [(64 << 10, "cpu"), (4 * MIB, "cpu"), (4 * MIB, "meta")]
)
def test_the_model_is_never_held_twice(registry, new_process, size, device):
    assert new_process().call(growth_of_the_peak, registry.address, size, device) < 40 * MIB
