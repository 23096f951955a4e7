import contextlib
import os

import pytest

# Before torch loads, and for every process that a test starts.
os.environ.update(
    SHARDWIRE_TOKEN="test-token", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1"
)
os.environ.pop("SHARDWIRE_LOG", None)

import shardwire as sw
from processes import Process, Ranks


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


@pytest.fixture
def new_volume(registry):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(sw.Volume(registry.address, **options))


@pytest.fixture
def new_process():
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(Process()))


@pytest.fixture(scope="session")
def ranks():
    with contextlib.closing(Ranks()) as ranks:
        yield ranks
