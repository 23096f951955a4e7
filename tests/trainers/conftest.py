"""These tests need peft, DeepSpeed and Megatron-Core. They run on the CPU, over gloo."""

import contextlib
import multiprocessing
import os
import sys
from pathlib import Path

import pytest

# Before torch loads, and for every process that a test starts.
os.environ.update(
    SHARDWIRE_TOKEN="test-token",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    DS_ACCELERATOR="cpu",
)
sys.path.append(str(Path(__file__).parents[1] / "python"))

import shardwire as sw
from processes import Ranks

# Each of these takes seconds to import, and so does that once for all ranks.
multiprocessing.set_forkserver_preload(
    ["deepspeed", "megatron.core.models.gpt.gpt_layer_specs", "peft", "pytest", "shardwire"]
)


@pytest.fixture
def registry():
    with sw.Registry() as registry:
        yield registry


@pytest.fixture
def volume(registry):
    with sw.Volume(registry.address) as volume:
        yield volume


@pytest.fixture
def client(registry):
    with sw.Client(registry.address) as client:
        yield client


@pytest.fixture(scope="module")
def ranks():
    """New ones for each package, since those change the processes that they run in."""
    with contextlib.closing(Ranks()) as ranks:
        yield ranks
