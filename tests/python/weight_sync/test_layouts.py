"""The layout helpers, each against slices of the whole tensors."""

import numpy as np
import pytest
import torch

import shardwire as sw
from shardwire import layouts
from tensors import identical, numbered

QKV = ("q", "k", "v")


def attention(num_heads, num_kv_heads, head_dim, *inner):
    return {
        "q": numbered(num_heads * head_dim, *inner),
        "k": numbered(num_kv_heads * head_dim, *inner, start=1000),
        "v": numbered(num_kv_heads * head_dim, *inner, start=2000),
    }


@pytest.mark.parametrize("grouped_source", [False, True])
def test_qkv_lands_in_views_of_one_tensor(volume, client, grouped_source):
    whole = attention(8, 2, 1, 4)
    q, k, v = whole.values()
    heads = {"num_heads": 8, "num_kv_heads": 2, "head_dim": 1}
    by_group = torch.cat([q[:4], k[:1], v[:1], q[4:], k[1:], v[1:]])
    source = layouts.grouped_qkv(QKV, by_group, **heads) if grouped_source else whole
    fused = torch.zeros(12, 4)
    with volume.share("model", source) as share:
        share.publish(1)
        report = client.subscribe("model", layouts.fused_qkv(QKV, fused, **heads)).pull()
    assert identical(fused, torch.cat([q, k, v]))
    assert report.staging_bytes == 0


@pytest.mark.parametrize("inner", [(3,), ()], ids=["weight", "bias"])
def test_kv_heads_are_replicated_when_workers_outnumber_them(volume, client, inner):
    whole = attention(8, 2, 4, *inner)
    volume.put_batch(whole)
    for rank, kv_rows in enumerate([np.s_[0:4], np.s_[0:4], np.s_[4:8], np.s_[4:8]]):
        fused = torch.zeros(16, *inner)
        cut = {"num_heads": 8, "num_kv_heads": 2, "head_dim": 4, "rank": rank, "world_size": 4}
        client.get_batch(layouts.fused_qkv(QKV, fused, **cut))
        q = whole["q"].chunk(4)[rank]
        assert identical(fused, torch.cat([q, whole["k"][kv_rows], whole["v"][kv_rows]]))


def test_grouped_qkv_is_a_source_across_ranks(new_volume, client):
    whole = attention(8, 4, 2, 3)
    by_group = torch.cat([tensor.reshape(4, -1, 3) for tensor in whole.values()], dim=1)
    for rank, mine in enumerate(by_group.flatten(0, 1).chunk(2)):
        cut = {"num_heads": 8, "num_kv_heads": 4, "head_dim": 2, "rank": rank, "world_size": 2}
        new_volume().put_batch(layouts.grouped_qkv(QKV, mine, **cut))
    assert all(identical(client.get(key), whole[key]) for key in QKV)


def test_query_heads_stay_with_their_kv_head():
    heads = [
        layouts.heads_of_rank(num_heads=9, num_kv_heads=3, rank=rank, world_size=2)
        for rank in range(2)
    ]
    assert heads == [(range(6), range(2)), (range(6, 9), range(2, 3))]


@pytest.mark.parametrize("keys", [("gate", "up"), ("both", "both")])
def test_gate_and_up_are_cut_alike(volume, client, keys):
    gate, up = numbered(7, 2), numbered(7, 2, start=100)
    volume.put_batch({"gate": gate, "up": up, "both": torch.cat([gate, up])})
    for rank in range(2):
        expected = torch.cat([gate.chunk(2)[rank], up.chunk(2)[rank]]).numpy()
        fused = np.zeros_like(expected)
        client.get_batch(layouts.fused_gate_up(keys, fused, size=7, rank=rank, world_size=2))
        assert np.array_equal(fused, expected)


def share_experts(new_volume, experts, ids_of_ranks, key="w"):
    shares = []
    for rank, ids in enumerate(ids_of_ranks):
        parts = layouts.stacked_experts({key: experts[ids]}, expert_ids=ids, num_experts=8)
        shares.append(new_volume().share("moe", parts, rank=rank, world_size=2))
        shares[-1].publish(1)
    return shares


@pytest.mark.parametrize("key", ["w", "experts.{}.w"])
def test_experts_go_by_global_id(new_volume, client, key):
    experts = numbered(8, 4, 4)
    shares = share_experts(new_volume, experts, [[0, 1, 2, 3], [4, 5, 6, 7]], key)
    for ids in ([0, 1], [2, 3], [4, 5], [6, 7], [3, 4], [7, 0, 1, 5]):
        out = torch.zeros(len(ids), 4, 4)
        parts = layouts.stacked_experts({key: out}, expert_ids=ids, num_experts=8)
        assert client.subscribe("moe", parts).pull().version == shares[0].version
        assert identical(out, experts[ids])


def test_experts_that_no_rank_claims_are_named(new_volume, client):
    shares = share_experts(new_volume, numbered(8, 4, 4), [[0, 1, 2, 3], [0, 1, 2, 3]])
    with pytest.raises(sw.Incomplete, match="4:8"):
        client.subscribe("moe", {"w": torch.zeros(8, 4, 4)}).pull(version=shares[0].version)


@pytest.mark.parametrize("rows", [[4, 4, 4, 4], [3, 3, 3, 3], [3, 3, 3, 1]], ids=str)
def test_vocabulary_padding_is_neither_filled_nor_published(volume, client, rows):
    whole = numbered(10, 2)
    volume.put("embed", whole)
    tensors = [torch.full((count, 2), -1.0) for count in rows]
    for rank, tensor in enumerate(tensors):
        cut = {"vocab_size": 10, "rank": rank, "world_size": 4}
        client.get_batch(layouts.padded_vocab("embed", tensor, **cut))
        volume.put_batch(layouts.padded_vocab("again", tensor, **cut))
    assert identical(torch.cat(tensors)[:10], whole)
    assert (torch.cat(tensors)[10:] == -1).all()
    assert identical(client.get("again"), whole)


def test_a_tied_key_is_published_from_the_same_memory(volume, client):
    volume.put_batch(layouts.tied({"embed": numbered(3, 2)}, {"head": "embed"}))
    assert identical(client.get("head"), numbered(3, 2))
    assert client.keys() == ["embed", "head"]


def test_transposed_weights(volume, client):
    whole = numbered(4, 6)
    volume.put_batch(layouts.transposed("w", whole.T.contiguous()))
    assert identical(client.get("w"), whole)
    out = torch.zeros(6, 2)
    client.get_batch(layouts.transposed("w", out, slice=sw.Slice((2, 0), (2, 6))))
    assert identical(out, whole[2:].T)
    client.get_batch(layouts.sharded("w", out.T, dim=0, rank=0, world_size=2))
    assert identical(out, whole[:2].T)


@pytest.mark.parametrize("offsets", [None, {"c": 16}], ids=str)
def test_flat_buffers_cut_across_keys(new_volume, client, offsets):
    whole = {"a": numbered(3, 3), "b": numbered(0, 2), "c": numbered(2, 5, start=50)}
    shapes = {key: tensor.shape for key, tensor in whole.items()}
    buffer = torch.zeros(28)
    buffer[:9] = whole["a"].flatten()
    buffer[(offsets or {"c": 9})["c"] :][:10] = whole["c"].flatten()
    for rank, mine in enumerate(buffer.chunk(4)):
        new_volume().put_batch(layouts.flat_buffer(shapes, mine, start=7 * rank, offsets=offsets))
    assert all(identical(client.get(key), whole[key]) for key in whole)
    out = torch.zeros(14)
    client.get_batch(layouts.flat_buffer(shapes, out, start=5, offsets=offsets))
    assert identical(out, buffer[5:19])


HEADS = {"num_heads": 8, "num_kv_heads": 2, "head_dim": 1}
ONE_OF_TWO = {"rank": 0, "world_size": 2}


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("'q', 'k', 'v' takes 12", lambda t: layouts.fused_qkv(QKV, t, **HEADS)),
        ("3 ranks cannot share", lambda t: layouts.fused_qkv(QKV, t, **HEADS, world_size=3)),
        ("whole query groups", lambda t: layouts.grouped_qkv(QKV, t, **HEADS, world_size=4)),
        ("rank 2 is not", lambda t: layouts.sharded("w", t, dim=0, rank=2, world_size=2)),
        ("no dim 2", lambda t: layouts.sharded("w", t, dim=2, **ONE_OF_TWO)),
        ("takes 4", lambda t: layouts.fused_gate_up(("gate", "up"), t)),
        ("cannot hold 11", lambda t: layouts.padded_vocab("w", t, vocab_size=11, **ONE_OF_TWO)),
        ("no expert 8", lambda t: layouts.stacked_experts({"w": t}, expert_ids=[8], num_experts=8)),
        ("1 experts", lambda t: layouts.stacked_experts({"w": t}, expert_ids=[0], num_experts=8)),
        ("cannot tie", lambda t: layouts.tied({"w": t}, {"head": "embed"})),
        ("one dim", lambda t: layouts.flat_buffer({"w": (10,)}, t)),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(message, call):
    with pytest.raises(sw.InvalidArgument, match=message):
        call(torch.zeros(5, 2))


def test_a_list_of_parts_may_hold_the_lists_of_helpers(volume, client):
    volume.put_batch({"a": numbered(2, 3), "b": numbered(2)})
    a, b = torch.zeros(3, 2), torch.zeros(2)
    client.get_batch([sw.layouts.transposed("a", a), sw.Part("b", b)])
    assert identical(a, numbered(2, 3).T)
    assert identical(b, numbered(2))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("rows", [1000, 1024])
def test_an_embedding_that_is_not_cut_is_filled_on_every_rank(volume, client, rank, rows):
    key, whole, out = "model.embed_tokens.weight", numbered(1000, 2), torch.zeros(rows, 2)
    volume.put(key, whole)
    config = {"vocab_size": 1000}
    client.get_batch(sw.layouts.tensor_parallel({key: out}, config, rank=rank, world_size=2))
    assert identical(out[:1000], whole)


def test_an_embedding_that_may_be_whole_or_padding_is_warned_of():
    state = {"model.embed_tokens.weight": torch.zeros(64, 2)}
    with pytest.warns(UserWarning, match="taken for padding") as caught:
        sw.layouts.tensor_parallel(state, {"vocab_size": 64}, rank=1, world_size=2)
    assert caught[0].filename == __file__
