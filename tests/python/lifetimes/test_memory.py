"""A sync costs no more memory than its staging."""

import re
from pathlib import Path

import pytest
import torch

import shardwire as sw

MIB = 1 << 20
STAGING = 4 * MIB
OVERHEAD = 4 * MIB
"""For stacks, code and connections."""
LAYERS, SHAPE = 8, (16384, 256)
"""128 MiB in all, of which the worker reads 128 bytes in every 256."""


def resident(field):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) * 1024


def growth_during(work):
    """The peak of resident memory over what there was before, less code that was paged in."""
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS") - resident("RssFile")
    result = work()
    return resident("VmHWM") - resident("RssFile") - before, result


def train(address):
    model = torch.nn.ParameterList(torch.ones(SHAPE) for _ in range(LAYERS))
    volume = sw.Volume(address, staging_bytes=STAGING)

    def sync():
        with volume.share("model", model) as share:
            for version in (1, 2):
                with torch.no_grad(), share.update(version):
                    for parameter in model:
                        parameter.fill_(version)
                share.wait_pulled(readers=1)

    return growth_during(sync)[0]


def serve(address, transport, method):
    rows, columns = SHAPE
    outs = [torch.full((rows, columns // 2), -1.0) for _ in range(LAYERS)]
    stripes = sw.MeshSlice((2,), ["SS(1,4)"], (1,))
    parts = [sw.Part(str(layer), out, stripes) for layer, out in enumerate(outs)]
    client = sw.Client(address, transports=transport, method=method, staging_bytes=STAGING)

    def sync():
        subscription = client.subscribe("model", parts)
        return [subscription.pull(version=version).useful_bytes for version in (1, 2)]

    growth, useful_bytes = growth_during(sync)
    assert all((out == 2).all() for out in outs)
    return growth, useful_bytes


@pytest.mark.parametrize(
    ("transport", "method"),
    [("local", "auto"), ("local", "pack"), ("local", "span"), ("tcp", "auto")],
)
def test_neither_side_copies_the_model(registry, new_process, transport, method):
    trainer, worker = new_process(), new_process()
    trainer.start(train, registry.address)
    worker_growth, useful_bytes = worker.call(serve, registry.address, transport, method)
    assert useful_bytes == [64 * MIB] * 2
    assert worker_growth <= STAGING + OVERHEAD
    assert trainer.result() <= STAGING + OVERHEAD
