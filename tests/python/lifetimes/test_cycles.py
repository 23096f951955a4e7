"""The package keeps nothing of what has been closed."""

import gc
import itertools
import sys

import pytest
import torch

import shardwire as sw


def subscribe(address, share, client, model, name):
    with client.subscribe("m", model, reshare=True) as subscription:
        subscription.pull_async().wait()
        share.wait_pulled(readers=1)


def share_anew(address, volume, client, model, name):
    with (
        volume.share(name, model) as share,
        client.subscribe(name, torch.nn.Linear(2, 2)) as reader,
    ):
        share.publish(1)
        reader.pull()
        share.wait_pulled(readers=1)


def connect(address, volume, client, model, name):
    with sw.Volume(address) as new_volume, sw.Client(address) as new_client:
        new_volume.share(name, model).publish(1)
        new_client.subscribe(name, torch.nn.Linear(2, 2)).pull()


def growth_in(address, cycle):
    """In Python's memory blocks, over 30 cycles."""
    names, model = (f"m{number}" for number in itertools.count()), torch.nn.Linear(2, 2)
    with sw.Volume(address) as volume, sw.Client(address) as client:
        share = volume.share("m", torch.nn.Linear(2, 2))
        share.publish(1)
        gc.freeze()  # So that collecting is quick.
        blocks = []
        for count in (5, 30):
            for name in itertools.islice(names, count):
                cycle(address, share if cycle is subscribe else volume, client, model, name)
            gc.collect()
            sys._clear_type_cache()
            blocks.append(sys.getallocatedblocks())
    return blocks[1] - blocks[0]


@pytest.mark.parametrize("cycle", [subscribe, share_anew, connect])
def test_a_cycle_leaves_no_python_object_behind(registry, new_process, cycle):
    assert new_process().call(growth_in, registry.address, cycle) < 15
