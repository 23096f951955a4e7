"""Which published key each destination reads, and what is left over on either side."""

import pytest
import torch
from torch import nn

import shardwire as sw
from tensors import identical, numbered


def published(volume, parts, **options):
    share = volume.share("m", parts, **options)
    share.publish(1)
    return share


def two_layers(bias=True):
    return nn.Sequential(nn.Linear(3, 4, bias=bias), nn.Linear(4, 2))


NAMES = ["net.0.weight", "module.net.0.weight", "_orig_mod.module.net._orig_mod.0.weight"]


@pytest.mark.parametrize("source", NAMES)
@pytest.mark.parametrize("destination", NAMES)
def test_wrappers_do_not_change_what_a_key_means(volume, client, source, destination):
    out = torch.zeros(3)
    published(volume, {source: numbered(3, start=1)})
    assert client.subscribe("m", {destination: out}).pull().unread_keys == ()
    assert identical(out, numbered(3, start=1))
    assert identical(client.get(f"m/{destination}"), out)
    assert client.exists(f"m/{destination}")


def test_a_module_that_is_really_called_module_is_kept_apart(volume, client):
    state = {"w": numbered(2), "module.w": numbered(2, start=5), "v": numbered(2)}
    published(volume, state)
    out = {key: torch.zeros(2) for key in state}
    client.subscribe("m", out).pull()
    assert all(identical(out[key], state[key]) for key in state)
    with pytest.raises(sw.KeyNotFound, match=r"module\.v"):
        client.subscribe("m", {**out, "module.v": torch.zeros(2)}).pull()
    with pytest.raises(sw.KeyNotFound):
        client.get("m/_orig_mod.w")


@pytest.mark.parametrize("kept", ["0.weight", "1.weight"])
def test_tied_weights_need_only_one_of_their_keys(volume, client, kept):
    worker = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    worker[1].weight = worker[0].weight
    published(volume, {kept: numbered(5, 3)})
    report = client.subscribe("m", worker).pull()
    assert (report.missing_keys, report.useful_bytes) == ((), 60)
    assert identical(worker[1].weight, numbered(5, 3))


TIED = {"vocab_size": 6, "tie_word_embeddings": True}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize("source_has_head", [False, True])
def test_the_source_decides_whether_the_head_is_tied(volume, client, source_has_head):
    source = {EMBEDDING: numbered(6, 2)} | ({HEAD: -numbered(6, 2)} if source_has_head else {})
    worker = {EMBEDDING: torch.zeros(3, 2), HEAD: torch.zeros(3, 2)}
    published(volume, source)
    client.subscribe("m", sw.layouts.tensor_parallel(worker, TIED, rank=0, world_size=2)).pull()
    assert identical(worker[HEAD], source.get(HEAD, source[EMBEDDING])[:3])


def test_a_worker_with_no_head_refuses_one_that_was_trained_apart(volume, client):
    published(volume, {EMBEDDING: numbered(6, 2), HEAD: -numbered(6, 2)})
    parts = sw.layouts.tensor_parallel({EMBEDDING: torch.zeros(6, 2)}, TIED, rank=0, world_size=1)
    with pytest.raises(sw.InvalidArgument, match=r"lm_head.*differ at the source"):
        client.subscribe("m", parts).pull()


def test_matching_no_key_is_an_error_even_if_not_strict(volume, client):
    published(volume, {"encoder.weight": numbered(2), "unrelated": numbered(2)})
    with pytest.raises(sw.KeyNotFound, match=r"nearest are 'encoder\.weight', 'unrelated'"):
        client.subscribe("m", {"encodr.weight": torch.zeros(2)}, strict=False).pull()


def test_the_report_lists_keys_that_were_not_read(volume, client):
    trainer = two_layers()
    trainer.add_module("value_head", nn.Linear(2, 1))
    published(volume, trainer)
    report = client.subscribe("m", two_layers()).pull()
    assert report.unread_keys == ("value_head.bias", "value_head.weight")


@pytest.mark.parametrize(
    "whole",
    [
        lambda model: model,
        lambda model: model.state_dict(),
        lambda model: sw.layouts.tensor_parallel(model, {}, rank=0, world_size=1),
    ],
)
@pytest.mark.parametrize(
    "extra", ["0.bias", "0.weight_scale_inv", "0.weight.absmax", "0.lora_A.weight"]
)
def test_a_model_may_not_skip_part_of_a_layer(volume, client, whole, extra):
    worker = two_layers(bias=False)
    published(volume, {**two_layers(bias=False).state_dict(), extra: torch.ones(4)})
    with pytest.raises(sw.InvalidArgument, match=f"'{extra}'.*strict=False") as caught:
        client.subscribe("m", whole(worker)).pull()
    assert not caught.value.partial
    assert client.subscribe("m", whole(worker), strict=False).pull().unread_keys == (extra,)
    assert extra in client.subscribe("m", {"0.weight": worker[0].weight}).pull().unread_keys


@pytest.mark.parametrize(
    "given", [lambda m: m, lambda m: sw.layouts.tensor_parallel(m, {}, rank=0, world_size=1)]
)
def test_the_report_names_buffers_that_no_pull_restores(volume, client, given):
    worker = two_layers()
    worker[1].register_buffer("inv_freq", torch.zeros(2), persistent=False)
    published(volume, two_layers())
    policy = client.subscribe("m", given(worker))
    assert policy.pull().unrestored_buffers == ("1.inv_freq",)
    assert policy.pull_async().wait().unrestored_buffers == ("1.inv_freq",)


def test_keys_beside_the_root_or_a_router_may_be_left_unread(volume, client):
    worker = nn.ParameterDict({"cls_token": torch.zeros(2)})
    worker.mlp = nn.ParameterDict({"router": torch.zeros(2)})
    others = {"mlp.experts.5.weight": torch.ones(2), "step": torch.ones(())}
    published(volume, worker.state_dict() | others)
    assert client.subscribe("m", lambda: worker).pull().unread_keys == tuple(others)


def test_extra_state_that_no_pull_can_set_is_named(volume, client):
    class Annotated(nn.Linear):
        def get_extra_state(self):
            return torch.ones(3)

    published(volume, Annotated(2, 2))
    report = client.subscribe("m", Annotated(2, 2)).pull()
    assert report.unrestored_buffers == report.unread_keys == ("_extra_state",)
