import os
import sys
from pathlib import Path

import pytest

_FOLDERS = [str(Path(__file__).parent / "platform"), str(Path(__file__).parent)]

# Before SGLang loads, and for every process that it starts.
sys.path += _FOLDERS
os.environ.update(
    PYTHONPATH=os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), *_FOLDERS]),
    SHARDWIRE_TOKEN="test-token",
    TORCHDYNAMO_DISABLE="1",
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_NCCL_SO_PATH="none",  # It would use the one that comes with torch, even with no GPU.
    SGLANG_CPU_OMP_THREADS_BIND="0|0",  # It wants an entry for each rank, and binds only with AMX.
)

import shardwire as sw  # noqa: E402


@pytest.fixture
def registry():
    with sw.Registry() as registry:
        yield registry
